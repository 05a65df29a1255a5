lib_libinternal_la_SOURCES += \
	lib/backing/backing.c \
	lib/backing/backing.h \
	lib/backing/carry.c \
	lib/backing/copies.c \
	lib/backing/fill.c \
	lib/backing/map.c \
	lib/backing/move.c \
	lib/backing/move.h \
	lib/backing/overflow.c \
	lib/backing/page.h \
	lib/backing/pages.c \
	lib/backing/segments.c
