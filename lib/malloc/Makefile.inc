pkginclude_HEADERS += \
	include/devpool/cuda_redirect.h \
	include/devpool/cuda_redirect_checks.h \
	include/devpool/malloc.h \
	include/devpool/redirect.h

lib_libinternal_la_SOURCES += \
	lib/malloc/malloc.c \
	lib/malloc/redirect.c
