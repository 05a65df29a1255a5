# The package itself is installed by pip, whose build runs `make install` into the wheel.
pythongluedir = $(pkglibdir)
pythonglue_LTLIBRARIES = python/python-glue.la
python_python_glue_la_SOURCES = \
	lib/core/size.c \
	lib/core/text.c \
	python/native/capsule.c \
	python/native/glue.h \
	python/native/size.c \
	python/native/stack.c
python_python_glue_la_CPPFLAGS = $(AM_CPPFLAGS)
python_python_glue_la_LDFLAGS = -module -avoid-version -shared -Wl,-z,nodelete

# The command carries the converter, as a list of bytes.
devpool_SOURCES += tools/commands/convert.c
python/convert.inc: python/convert.py
	@$(MKDIR_P) python
	$(AM_V_GEN)od -An -v -tu1 $(top_srcdir)/python/convert.py | sed 's/[0-9][0-9]*/&,/g' >$@
tools/commands/devpool-convert.$(OBJEXT): python/convert.inc
BUILT_SOURCES += python/convert.inc
CLEANFILES += python/convert.inc

EXTRA_DIST += \
	python/convert.py \
	python/devpool/__init__.py \
	python/devpool/__main__.py \
	python/devpool/_blocks.py \
	python/devpool/_buffer.py \
	python/devpool/_dlpack.py \
	python/devpool/_errors.py \
	python/devpool/_layout.py \
	python/devpool/_limits.py \
	python/devpool/_native.py \
	python/devpool/_observe.py \
	python/devpool/_pools.py \
	python/devpool/_side.py \
	python/devpool/_sizes.py \
	python/devpool/_sleep.py \
	python/devpool/cupy.py \
	python/devpool/numba.py \
	python/devpool/py.typed \
	python/devpool/rmm.py \
	python/devpool/torch_memory_saver.py \
	python/hatch_build.py

include tests/cpp/Makefile.inc
include tests/python/Makefile.inc
