pkginclude_HEADERS += include/devpool/share.h

lib_libinternal_la_SOURCES += \
	lib/share/export.c \
	lib/share/import.c \
	lib/share/share.h \
	lib/share/socket.c
