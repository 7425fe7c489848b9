"""The interface between the places where firmware runs and the checks that use them.

Three classes build on each other. A `Device` is what reports know of such a place. A `Backend` adds the few methods
that each kind of target must supply. A `Target` adds the methods that users call, which are written once.
"""
