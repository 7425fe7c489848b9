def test_a_nested_given_has_no_deadline_only_while_a_target_is_in_use(pytester, compile_text):
    pytester.makepyfile(
        """
        from hypothesis import given, settings, strategies as st

        settings.register_profile("strict", deadline=200, max_examples=7)
        settings.load_profile("strict")

        def in_force():
            seen = []

            @given(st.none())
            def nested(_):
                seen.append(settings())

            nested()
            return seen[0]

        def test_with_a_target(mcu):
            assert (in_force().deadline, in_force().max_examples) == (None, 7)

        def test_without():
            assert in_force().deadline.total_seconds() == 0.2
        """
    )
    elf = compile_text("int one(void) { return 1; }")
    pytester.runpytest_subprocess(f"--mcu-firmware={elf}").assert_outcomes(passed=2)
