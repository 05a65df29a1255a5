# The package itself is installed by pip, whose build runs `make install` into the wheel.
pythongluedir = $(pkglibdir)
pythonglue_LTLIBRARIES = python/python-glue.la
python_python_glue_la_SOURCES = python/native/glue.h python/native/size.c python/native/stack.c \
	lib/core/size.c lib/core/text.c
python_python_glue_la_CPPFLAGS = $(AM_CPPFLAGS)
python_python_glue_la_LDFLAGS = -module -avoid-version -shared -Wl,-z,nodelete

EXTRA_DIST += \
	python/devpool/__init__.py \
	python/devpool/__main__.py \
	python/devpool/_errors.py \
	python/devpool/_layout.py \
	python/devpool/_limits.py \
	python/devpool/_native.py \
	python/devpool/_observe.py \
	python/devpool/_pools.py \
	python/devpool/_sizes.py \
	python/devpool/py.typed \
	python/hatch_build.py
