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
tests_buffer_property_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=malloc,--wrap=calloc,--wrap=reallocarray
tests_buffer_queues_CPPFLAGS = $(test_cppflags)
tests_buffer_queues_LDADD = $(buffer_test_ldadd)
tests_buffer_spilling_CPPFLAGS = $(test_cppflags)
tests_buffer_spilling_LDADD = $(buffer_test_ldadd)
tests_buffer_workspaces_CPPFLAGS = $(test_cppflags)
tests_buffer_workspaces_LDADD = $(buffer_test_ldadd)

EXTRA_DIST += tests/buffer/hip_stand_in.c
if HAVE_HIP
check_PROGRAMS += tests/buffer/hip
TESTS += tests/buffer/hip
tests_buffer_hip_CPPFLAGS = $(test_cppflags)
tests_buffer_hip_LDADD = $(buffer_test_ldadd)
tests_buffer_hip_LDFLAGS = $(AM_LDFLAGS) -Wl,-rpath,$(abs_top_builddir)/tests/buffer \
	-Wl,--push-state,--no-as-needed,$(hip_stand_in),--pop-state
EXTRA_tests_buffer_hip_DEPENDENCIES = $(hip_stand_in)

hip_stand_in = tests/buffer/libamdhip64.so.$(HIP_MAJOR)
CLEANFILES += $(hip_stand_in)
$(hip_stand_in): tests/buffer/hip_stand_in.c
	@$(MKDIR_P) tests/buffer
	$(AM_V_CCLD)$(CC) -Wall -Wextra $(WERROR_CFLAGS) $(HIP_CPPFLAGS) -shared -fPIC -o $@ \
	    -Wl,-soname,libamdhip64.so.$(HIP_MAJOR) $(top_srcdir)/tests/buffer/hip_stand_in.c
endif
