cmakepackagedir = $(libdir)/cmake/devpool
cmakepackage_DATA = cmake/devpoolConfig.cmake cmake/devpoolConfigVersion.cmake
EXTRA_DIST += cmake/devpoolConfig.cmake.in cmake/devpoolConfigVersion.cmake.in
CLEANFILES += $(cmakepackage_DATA)

fill_cmake = $(MKDIR_P) cmake && sed -e 's|[@]VERSION@|$(PACKAGE_VERSION)|' \
	-e "s|[@]INCLUDE_FROM_LIB@|`realpath -ms --relative-to='$(libdir)' '$(includedir)'`|" \
	$(top_srcdir)/$@.in >$@
cmake/devpoolConfig.cmake: cmake/devpoolConfig.cmake.in Makefile
	$(AM_V_GEN)$(fill_cmake)
cmake/devpoolConfigVersion.cmake: cmake/devpoolConfigVersion.cmake.in Makefile
	$(AM_V_GEN)$(fill_cmake)
