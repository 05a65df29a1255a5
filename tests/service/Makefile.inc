# The command's tests in tests/cli watch this program.
check_PROGRAMS += tests/service/puppet
tests_service_puppet_LDADD = lib/libinternal.la
tests_service_puppet_LDFLAGS = $(AM_LDFLAGS) $(with_swap)
