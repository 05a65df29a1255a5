check_PROGRAMS += tests/service/test_group
TESTS += tests/service/test_group
gpu_test_programs += tests/service/test_group
tests_service_test_group_SOURCES = tests/service/test_group.c tests/service/peer.c \
	tests/service/peer.h
tests_service_test_group_CPPFLAGS = $(test_cppflags)
tests_service_test_group_LDADD = $(test_ldadd)

check_PROGRAMS += tests/service/test_kills
TESTS += tests/service/test_kills
tests_service_test_kills_SOURCES = tests/service/test_kills.c tests/service/peer.c \
	tests/service/peer.h
tests_service_test_kills_CPPFLAGS = $(test_cppflags)
tests_service_test_kills_LDADD = $(test_ldadd)

check_PROGRAMS += tests/service/test_observe
TESTS += tests/service/test_observe
tests_service_test_observe_CPPFLAGS = $(test_cppflags)
tests_service_test_observe_LDADD = $(test_ldadd)

# The command's tests in tests/cli watch this program.
check_PROGRAMS += tests/service/puppet
tests_service_puppet_LDADD = lib/libinternal.la
