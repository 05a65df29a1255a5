lib_libinternal_la_SOURCES += \
	lib/core/error.c \
	lib/core/error.h \
	lib/core/foreign.c \
	lib/core/foreign.h \
	lib/core/futex.c \
	lib/core/lock.c \
	lib/core/lock.h \
	lib/core/options.c \
	lib/core/options.h \
	lib/core/outer.c \
	lib/core/outer.h \
	lib/core/record.c \
	lib/core/shared_file.c \
	lib/core/shared_file.h \
	lib/core/size.c \
	lib/core/size.h \
	lib/core/text.c \
	lib/core/text.h
