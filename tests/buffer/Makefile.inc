check_LTLIBRARIES += tests/buffer/libfixture.la
tests_buffer_libfixture_la_SOURCES = tests/buffer/fixture.c tests/buffer/fixture.h
tests_buffer_libfixture_la_CPPFLAGS = $(test_cppflags)
buffer_test_ldadd = tests/buffer/libfixture.la $(test_ldadd)

buffer_tests = \
	tests/buffer/buffers \
	tests/buffer/dlpack \
	tests/buffer/property \
	tests/buffer/queues \
	tests/buffer/spilling \
	tests/buffer/workspaces
check_PROGRAMS += $(buffer_tests)
TESTS += $(buffer_tests)
gpu_test_programs += $(buffer_tests)

tests_buffer_buffers_CPPFLAGS = $(test_cppflags)
tests_buffer_buffers_LDADD = $(buffer_test_ldadd)
tests_buffer_dlpack_CPPFLAGS = $(test_cppflags)
tests_buffer_dlpack_LDADD = $(buffer_test_ldadd)
tests_buffer_property_CPPFLAGS = $(test_cppflags)
tests_buffer_property_LDADD = $(buffer_test_ldadd)
tests_buffer_queues_CPPFLAGS = $(test_cppflags)
tests_buffer_queues_LDADD = $(buffer_test_ldadd)
tests_buffer_spilling_CPPFLAGS = $(test_cppflags)
tests_buffer_spilling_LDADD = $(buffer_test_ldadd)
tests_buffer_workspaces_CPPFLAGS = $(test_cppflags)
tests_buffer_workspaces_LDADD = $(buffer_test_ldadd)
