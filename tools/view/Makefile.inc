tools_libtools_la_SOURCES += \
	tools/replay/search.h \
	tools/snapshot/stretches.c tools/snapshot/stretches.h \
	tools/view/proc.c tools/view/proc.h

devpool_SOURCES += \
	tools/snapshot/source.c tools/snapshot/source.h \
	tools/view/blockers.c tools/view/blockers.h \
	tools/view/gpus.c tools/view/gpus.h \
	tools/view/screen.c tools/view/screen.h \
	tools/view/selection.c tools/view/selection.h \
	tools/view/view.c tools/view/view.h

include tests/view/Makefile.inc
