pkginclude_HEADERS += include/devpool/queue.h

lib_libinternal_la_SOURCES += \
	lib/ctx/device/cpu.c \
	lib/ctx/device/device.c \
	lib/ctx/device/device.h \
	lib/ctx/device/extras.c \
	lib/ctx/device/gpu.c \
	lib/ctx/device/host_memory.c \
	lib/ctx/device/pinned.c \
	lib/ctx/device/prefault.c \
	lib/ctx/queue/active.c \
	lib/ctx/queue/callback.c \
	lib/ctx/queue/event.c \
	lib/ctx/queue/mark.c \
	lib/ctx/queue/queue.c \
	lib/ctx/queue/queue.h \
	lib/ctx/runtime/capture.c \
	lib/ctx/runtime/capture.h \
	lib/ctx/runtime/gate.c \
	lib/ctx/runtime/gate.h \
	lib/ctx/runtime/gpu.c \
	lib/ctx/runtime/runtime.h \
	lib/ctx/runtime/sim/contents.c \
	lib/ctx/runtime/sim/control.h \
	lib/ctx/runtime/sim/graph.c \
	lib/ctx/runtime/sim/memory.c \
	lib/ctx/runtime/sim/queue.c \
	lib/ctx/runtime/sim/runtime.c \
	lib/ctx/runtime/sim/sim.h \
	lib/ctx/runtime/sim/stream.c

if HAVE_CUDA
lib_libinternal_la_SOURCES += \
	lib/ctx/runtime/cuda.c \
	lib/ctx/runtime/cuda_driver.c \
	lib/ctx/runtime/cuda_driver.h
else
lib_libinternal_la_SOURCES += lib/ctx/runtime/cuda_absent.c
endif

if HAVE_HIP
lib_libinternal_la_SOURCES += lib/ctx/runtime/hip.c
AM_CPPFLAGS += $(HIP_CPPFLAGS)
endif
