pkginclude_HEADERS += include/devpool/cuda_redirect.h include/devpool/malloc.h

lib_libinternal_la_SOURCES += \
	lib/malloc/malloc.c
