lib_libinternal_la_SOURCES += \
	lib/limit/context_charge.c \
	lib/limit/context_charge.h \
	lib/limit/counter.c \
	lib/limit/counter.h \
	lib/limit/groups.c \
	lib/limit/groups.h \
	lib/limit/holders.c \
	lib/limit/holders.h \
	lib/limit/ledger.c \
	lib/limit/ledger.h \
	lib/limit/limit.c \
	lib/limit/limit.h \
	lib/limit/member.c \
	lib/limit/member.h \
	lib/limit/pressure.c \
	lib/limit/pressure.h \
	lib/limit/reclaim.c \
	lib/limit/reclaim.h \
	lib/limit/requests.c \
	lib/limit/seat.h
