pkginclude_HEADERS += include/devpool/observe.h

lib_libinternal_la_SOURCES += \
	lib/observe/describe.c \
	lib/observe/describe.h \
	lib/observe/events.c \
	lib/observe/events.h \
	lib/observe/frames.c \
	lib/observe/frames.h \
	lib/observe/identity.c \
	lib/observe/identity.h \
	lib/observe/orders.c \
	lib/observe/orders.h \
	lib/observe/output.c \
	lib/observe/output.h \
	lib/observe/owners.c \
	lib/observe/owners.h \
	lib/observe/peaks.c \
	lib/observe/peaks.h \
	lib/observe/publish.c \
	lib/observe/publish.h \
	lib/observe/site.c \
	lib/observe/site.h \
	lib/observe/snapshot.c \
	lib/observe/snapshot.h \
	lib/observe/subject.c \
	lib/observe/subject.h \
	lib/observe/trace.c \
	lib/observe/trace.h
