lib_libinternal_la_SOURCES += \
	lib/pool/alloc.c \
	lib/pool/away.c \
	lib/pool/block.c \
	lib/pool/block.h \
	lib/pool/cache/cache.c \
	lib/pool/cache/cache.h \
	lib/pool/cache/caches.c \
	lib/pool/debug/debug.h \
	lib/pool/debug/guard.c \
	lib/pool/debug/nvtx.c \
	lib/pool/debug/shadow.c \
	lib/pool/errand.c \
	lib/pool/export.c \
	lib/pool/free.c \
	lib/pool/grow.c \
	lib/pool/headroom.c \
	lib/pool/miss.c \
	lib/pool/miss.h \
	lib/pool/observed.c \
	lib/pool/order/bind.c \
	lib/pool/order/fence.c \
	lib/pool/order/lane.c \
	lib/pool/order/order.h \
	lib/pool/order/transfer.c \
	lib/pool/order/uses.c \
	lib/pool/overflow.c \
	lib/pool/pack.c \
	lib/pool/parts.h \
	lib/pool/policy.c \
	lib/pool/pool.c \
	lib/pool/pool.h \
	lib/pool/pressure.c \
	lib/pool/range/buckets.h \
	lib/pool/range/index.c \
	lib/pool/range/index.h \
	lib/pool/range/range.h \
	lib/pool/range/ranges.c \
	lib/pool/range/ranges.h \
	lib/pool/refusal.c \
	lib/pool/regions.c \
	lib/pool/sleep.c \
	lib/pool/spans.c \
	lib/pool/stats.c \
	lib/pool/trim.c \
	lib/pool/whole.c

# Only the tests and the benchmarks link the invariant checker.
noinst_LTLIBRARIES += lib/libchecker.la
lib_libchecker_la_SOURCES = lib/pool/debug/check.c
