swap_tests = tests/swap/test_kills tests/swap/test_turns
check_PROGRAMS += $(swap_tests)
TESTS += $(swap_tests)

swap_members = tests/swap/member.c tests/swap/member.h tests/limit/peer.c tests/limit/peer.h
tests_swap_test_kills_SOURCES = tests/swap/test_kills.c $(swap_members)
tests_swap_test_kills_CPPFLAGS = $(test_cppflags)
tests_swap_test_kills_LDADD = $(test_ldadd)
tests_swap_test_kills_LDFLAGS = $(AM_LDFLAGS) $(with_swap) -Wl,--wrap=dp_gate_close
tests_swap_test_turns_SOURCES = tests/swap/test_turns.c $(swap_members)
tests_swap_test_turns_CPPFLAGS = $(test_cppflags)
tests_swap_test_turns_LDADD = $(test_ldadd)
tests_swap_test_turns_LDFLAGS = $(AM_LDFLAGS) $(with_swap)
