pool_tests = tests/pool/test_confined tests/pool/test_faults tests/pool/test_frees \
	tests/pool/test_graphs tests/pool/test_growth tests/pool/test_guard tests/pool/test_model \
	tests/pool/test_streams tests/pool/test_stress tests/pool/test_threads \
	tests/pool/test_overflow tests/pool/test_sleep tests/pool/test_whole
check_PROGRAMS += $(pool_tests)
TESTS += $(pool_tests)
gpu_test_programs += tests/pool/test_confined tests/pool/test_frees tests/pool/test_graphs \
	tests/pool/test_growth tests/pool/test_guard tests/pool/test_streams tests/pool/test_stress \
	tests/pool/test_overflow tests/pool/test_sleep tests/pool/test_threads tests/pool/test_whole

tests_pool_test_confined_CPPFLAGS = $(test_cppflags)
tests_pool_test_confined_LDADD = $(test_ldadd)
tests_pool_test_faults_CPPFLAGS = $(test_cppflags)
tests_pool_test_faults_LDADD = $(test_ldadd)
tests_pool_test_faults_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc
tests_pool_test_frees_CPPFLAGS = $(test_cppflags)
tests_pool_test_frees_LDADD = $(test_ldadd)
tests_pool_test_frees_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc,--wrap=malloc,--wrap=realloc
tests_pool_test_graphs_CPPFLAGS = $(test_cppflags)
tests_pool_test_graphs_LDADD = $(test_ldadd)
tests_pool_test_growth_CPPFLAGS = $(test_cppflags)
tests_pool_test_growth_LDADD = $(test_ldadd)
tests_pool_test_guard_CPPFLAGS = $(test_cppflags)
tests_pool_test_guard_LDADD = $(test_ldadd)
tests_pool_test_model_CPPFLAGS = $(test_cppflags)
tests_pool_test_model_LDADD = $(test_ldadd)
tests_pool_test_overflow_CPPFLAGS = $(test_cppflags)
tests_pool_test_overflow_LDADD = $(test_ldadd)
tests_pool_test_sleep_CPPFLAGS = $(test_cppflags)
tests_pool_test_sleep_LDADD = $(test_ldadd)
tests_pool_test_streams_CPPFLAGS = $(test_cppflags)
tests_pool_test_streams_LDADD = $(test_ldadd)
tests_pool_test_stress_CPPFLAGS = $(test_cppflags)
tests_pool_test_stress_LDADD = $(test_ldadd)
tests_pool_test_threads_CPPFLAGS = $(test_cppflags)
tests_pool_test_threads_LDADD = $(test_ldadd)
tests_pool_test_whole_CPPFLAGS = $(test_cppflags)
tests_pool_test_whole_LDADD = $(test_ldadd)
