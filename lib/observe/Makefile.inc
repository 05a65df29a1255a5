lib_libinternal_la_SOURCES += \
	lib/observe/transfers.c \
	lib/observe/transfers.h
