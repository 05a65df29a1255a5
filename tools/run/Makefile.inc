devpool_SOURCES += \
	tools/commands/run.c \
	tools/run/caps.c \
	tools/run/environment.c tools/run/environment.h \
	tools/run/places.c tools/run/places.h

# make may be given other directories than configure was, so these are written by make.
tools/run/directories.h: Makefile
	@$(MKDIR_P) tools/run
	$(AM_V_GEN)printf '#define %s "%s"\n' CONFIGURED_LIBDIR '$(libdir)' \
	    SOURCE_DIR '$(abs_top_srcdir)' >$@
tools/run/devpool-places.$(OBJEXT): tools/run/directories.h
BUILT_SOURCES += tools/run/directories.h
CLEANFILES += tools/run/directories.h
