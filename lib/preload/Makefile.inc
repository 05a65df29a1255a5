if HAVE_SHIM
lib_libinternal_la_SOURCES += \
	lib/preload/accounts.c \
	lib/preload/accounts.h \
	lib/preload/arrays.c \
	lib/preload/blocks.c \
	lib/preload/captures.c \
	lib/preload/contexts.c \
	lib/preload/driver_pools.c \
	lib/preload/exports.c \
	lib/preload/gating.c \
	lib/preload/hooks.h \
	lib/preload/info.c \
	lib/preload/lookup.c \
	lib/preload/names.h \
	lib/preload/ordered.c \
	lib/preload/paged.c \
	lib/preload/physical.c \
	lib/preload/physical.h \
	lib/preload/physical_swap.c \
	lib/preload/plain.c \
	lib/preload/pointers.c

# It finds the library beside itself, wherever the prefix is moved to. As an RPATH, that also wins
# over an older library in LD_LIBRARY_PATH.
lib_LTLIBRARIES += libdevpool-preload.la
libdevpool_preload_la_SOURCES = lib/preload/shim.c
libdevpool_preload_la_LIBADD = libdevpool.la
libdevpool_preload_la_LDFLAGS = -module -shared -avoid-version \
	-Wl,--disable-new-dtags -Wl,-rpath,'$$ORIGIN'
endif
