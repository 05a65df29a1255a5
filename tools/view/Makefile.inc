tools_libtools_la_SOURCES += tools/view/proc.c tools/view/proc.h tools/replay/search.h

devpool_SOURCES += \
	tools/view/gpus.c tools/view/gpus.h \
	tools/view/screen.c tools/view/screen.h \
	tools/view/selection.c tools/view/selection.h \
	tools/view/view.c tools/view/view.h

include tests/view/Makefile.inc
