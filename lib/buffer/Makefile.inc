pkginclude_HEADERS += \
	include/devpool/buffer.h \
	include/devpool/dlpack.h \
	include/devpool/workspace.h

lib_libinternal_la_SOURCES += \
	lib/buffer/access.c \
	lib/buffer/block.c \
	lib/buffer/block.h \
	lib/buffer/buffer.c \
	lib/buffer/copy.c \
	lib/buffer/dlpack.c \
	lib/buffer/dlpack_abi.h \
	lib/buffer/loan.c \
	lib/buffer/print.c \
	lib/buffer/reshape.c \
	lib/buffer/spill.c \
	lib/buffer/state.c \
	lib/buffer/state.h \
	lib/buffer/storage.h \
	lib/buffer/sync.c \
	lib/buffer/touch.c \
	lib/buffer/transfer.c \
	lib/buffer/type.c \
	lib/buffer/type.h \
	lib/buffer/workspace.c
