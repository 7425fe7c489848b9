"""Neural networks as their owners bring them: TFLite Micro, model files as references, and layers.

On the firmware's side, `interpreter` reads a TFLite Micro interpreter in a target's memory, and `micro` makes a model
of it. On the host's side, `graph` reads a .tflite file, `runtimes` runs a model file, and `references` fits that to the
firmware's inputs and outputs, with the help of `layouts` and `multipliers`. `table` sets the two sides against each
other, layer by layer.
"""
