pkginclude_HEADERS += include/devpool/share.h

lib_libinternal_la_SOURCES += \
	lib/share/addresses.c \
	lib/share/export.c \
	lib/share/import.c \
	lib/share/mapped.c \
	lib/share/mapped.h \
	lib/share/share.h \
	lib/share/socket.c
