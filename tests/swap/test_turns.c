/* Who leaves the card, for whom, and what happens when nobody can. */
#include "core/lock.h"
#include "limit/ledger.h"
#include "member.h"
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static report refused(const peer *member, size_t size, const char *words)
{
    order(member, GROW, size);
    report r = await_report(member);
    ck_assert_msg(r.status == DEVPOOL_ERROR_OUT_OF_MEMORY && strstr(r.error, words), "%s", r.error);
    return r;
}

static void await_away(const peer *member, size_t bytes)
{
    for (int tries = 0; have(member, LOOK, 0).away != bytes; dp_sleep_us(10000))
        EXPECT(++tries < 3000);
}

START_TEST(members_that_fit_run_side_by_side_and_see_the_whole_limit)
{
    new_swapping_group("100M");
    peer a = start_member(NULL), b = start_member(NULL);
    have(&a, GROW, 40 * MIB);
    have(&b, GROW, 60 * MIB);
    for (int tries = 0; have(&b, LOOK, 0).free_bytes != 40 * MIB; dp_sleep_us(10000))
        EXPECT(++tries < 3000);
    EXPECT(strstr(have(&a, TOUCH, 0).swap, "\"swaps_out\":0") && !have(&b, TOUCH, 0).away);
    refused(&b, 50 * MIB, "limit of 100 MiB");
    EXPECT(!have(&a, LOOK, 0).away);
}

START_TEST(the_one_that_has_been_idle_longest_gives_only_the_shortfall)
{
    new_swapping_group("100M");
    peer members[] = {start_member(NULL), start_member(NULL)}, c = start_member(NULL);
    const peer *older = &members[_i], *newer = &members[!_i];
    have(older, GROW, 40 * MIB);
    have(newer, GROW, 40 * MIB);
    dp_sleep_us(700000);
    have(newer, TOUCH, 0);
    have(&c, GROW, 30 * MIB);
    EXPECT(have(older, LOOK, 0).away == 10 * MIB && !have(newer, LOOK, 0).away);
    EXPECT(strstr(have(older, LOOK, 0).swap, "\"state\":\"away\""));
    report back = have(older, TOUCH, 0);
    EXPECT(!back.away && strstr(back.swap, "\"swapped_in_bytes\":10485760"));
    EXPECT(have(newer, LOOK, 0).away + have(&c, LOOK, 0).away == 10 * MIB);
    have(newer, TOUCH, 0);
    have(&c, TOUCH, 0);
}

START_TEST(a_cache_goes_before_a_live_block)
{
    new_swapping_group("100M");
    peer a = start_member(NULL), b = start_member(NULL);
    have(&a, GROW, 90 * MIB);
    have(&b, GROW, 90 * MIB);
    EXPECT(!have(&a, RELEASE, 0).away);
    have(&b, RELEASE, 0);
    have(&a, GROW, 100 * MIB);
    EXPECT(strstr(have(&b, LOOK, 0).swap, "\"swaps_out\":0"));
}

START_TEST(busy_members_all_get_turns)
{
    new_swapping_group("32M");
    setenv("DEVPOOL_SWAP_TURN", "100ms", 1);
    peer members[] = {start_member(NULL), start_member(NULL), start_member(NULL)};
    for (size_t i = 0; i < COUNT(members); i++)
        have(&members[i], GROW, 24 * MIB);
    for (long period_us = 2000000, enough = false; !enough; period_us *= 2) {
        for (size_t i = 0; i < COUNT(members); i++)
            order(&members[i], WORK, 0);
        dp_sleep_us(period_us);
        for (size_t i = 0; i < COUNT(members); i++)
            order(&members[i], LOOK, 0);
        uint64_t least = UINT64_MAX, most = 0;
        for (size_t i = 0; i < COUNT(members); i++) {
            report r = await_report(&members[i]);
            EXPECT(r.status == DEVPOOL_OK && await_report(&members[i]).status == DEVPOOL_OK);
            least = dp_min(least, r.gaps);
            most = dp_max(most, r.gaps);
        }
        EXPECT(most <= 2 * least + 4);
        enough = least >= 3;
    }
}

START_TEST(a_busy_member_keeps_the_card_for_its_turn)
{
    new_swapping_group("32M");
    setenv("DEVPOOL_SWAP_TURN", "1h", 1);
    peer a = start_member(NULL), b = start_member(NULL);
    have(&b, GROW, 24 * MIB);
    have(&a, GROW, 24 * MIB);
    order(&a, WORK, 0);
    dp_sleep_us(100000);
    order(&b, TOUCH, 0);
    bool waited = !has_report(&b, 500);
    order(&a, LOOK, 0);
    /* On a loaded machine it may have gone without a call for long enough to count as idle. */
    EXPECT(waited || await_report(&a).gaps);
    EXPECT(await_report(&b).status == DEVPOOL_OK);
}

START_TEST(members_that_wake_together_both_get_in)
{
    new_swapping_group("64M");
    peer a = start_member(NULL), b = start_member(NULL);
    have(&a, GROW, 48 * MIB);
    have(&b, GROW, 48 * MIB);
    for (int round = 0; round < 10; round++) {
        EXPECT(!have(&a, ORDER_SLEEP, 1).reserved && !have(&b, ORDER_SLEEP, 1).reserved);
        order(&a, TOUCH, 0);
        order(&b, TOUCH, 0);
        EXPECT(await_report(&a).status == DEVPOOL_OK && await_report(&b).status == DEVPOOL_OK);
    }
}

START_TEST(one_that_cannot_leave_is_passed_over)
{
    new_swapping_group("100M");
    peer stuck = start_member(NULL), other = start_member(NULL), c = start_member(NULL);
    have(&stuck, GROW, 40 * MIB);
    have(&stuck, _i ? CAPTURE : STALL, 0);
    dp_sleep_us(500000);
    have(&other, GROW, 40 * MIB);
    have(&c, GROW, 50 * MIB);
    EXPECT(!have(&stuck, LOOK, 0).away && have(&other, LOOK, 0).away == 30 * MIB);
    if (!_i)
        refused(&c, 40 * MIB, "work that does not end");
    have(&stuck, FINISH, 0);
    have(&c, GROW, 40 * MIB);
    have(&stuck, TOUCH, 0);
}

START_TEST(what_cannot_move_stays_and_is_named)
{
    char words[64];
    new_swapping_group("100M");
    peer a = start_member(_i ? "DEVPOOL_SWAP=exempt" : NULL), b = start_member(NULL);
    have(&b, GROW, 50 * MIB);
    have(&a, GROW, 60 * MIB);
    have(&a, _i ? LOOK : EXPORT, 0);
    EXPECT(have(&b, RELEASE, 0).away == 0);
    snprintf(words, sizeof words, "process %d is exempt, or holds memory that cannot move", a.pid);
    EXPECT(refused(&b, 50 * MIB, words).free_bytes == 40 * MIB);
    EXPECT(strstr(have(&a, TOUCH, 0).swap, "\"fixed_bytes\":62914560"));
}

/* Its main thread is at the gate, so its figures are read from the group's file. */
static size_t held_by_group(void)
{
    return limit_of("group/sim:0").held_bytes;
}

START_TEST(one_that_cannot_come_back_waits_holding_nothing)
{
    new_swapping_group("100M");
    peer a = start_member(NULL), b = start_member(NULL),
         outsider = start_member("DEVPOOL_SWAP=off");
    have(&a, GROW, 60 * MIB);
    have(&b, GROW, 70 * MIB);
    if (_i) {
        have(&b, RELEASE, 0);
        have(&outsider, GROW, 70 * MIB);
    } else {
        dp_sleep_us(300000);
        EXPECT(!kill(b.pid, SIGSTOP));
    }
    order(&a, ORDER_WAKE, 0);
    report r = await_report(&a);
    char words[64];
    snprintf(words, sizeof words, "process %d %s", _i ? outsider.pid : b.pid,
             _i ? "holds" : "does not answer");
    ck_assert_msg(r.status == DEVPOOL_ERROR_BUSY && strstr(r.error, words), "%s", r.error);
    EXPECT(strstr(r.swap, _i ? "\"waits_for\":\"outsider\"" : "\"waits_for\":\"stopped\""));
    await_away(&a, 60 * MIB);
    EXPECT(held_by_group() == 70 * MIB);
    order(&a, TOUCH, 0);
    EXPECT(!has_report(&a, 100));
    EXPECT(!kill(_i ? outsider.pid : b.pid, _i ? SIGKILL : SIGCONT));
    EXPECT(await_report(&a).status == DEVPOOL_OK);
}

START_TEST(without_room_on_the_host_the_allocation_fails_and_nothing_is_lost)
{
    new_swapping_group("100M");
    setenv(_i ? "DEVPOOL_GROUP_HOST_LIMIT" : "DEVPOOL_HOST_LIMIT", "20M", 1);
    peer a = start_member(NULL), b = start_member(NULL);
    have(&a, GROW, 80 * MIB);
    have(&b, GROW, 10 * MIB);
    refused(&b, 60 * MIB, "no room on the host");
    EXPECT(!have(&a, LOOK, 0).away);
    have(&a, TOUCH, 0);
    have(&b, GROW, 20 * MIB);
    have(&b, TOUCH, 0);
    have(&a, TOUCH, 0);
}

START_TEST(two_change_places_where_the_host_holds_little_more_than_one)
{
    new_swapping_group("640M");
    setenv("DEVPOOL_GROUP_HOST_LIMIT", "900M", 1);
    peer a = start_member(NULL), b = start_member(NULL);
    have(&a, GROW, 640 * MIB);
    have(&b, GROW, 640 * MIB);
    have(&a, TOUCH, 0);
    have(&b, TOUCH, 0);
}

START_TEST(a_member_that_was_put_to_sleep_stays_until_it_is_woken)
{
    new_swapping_group("100M");
    peer a = start_member(NULL), exempt = start_member("DEVPOOL_SWAP=exempt");
    have(&a, GROW, 50 * MIB);
    report r = have(&a, ORDER_SLEEP, 0);
    EXPECT(!r.reserved && r.away == 50 * MIB && strstr(r.swap, "\"state\":\"held\""));
    EXPECT(!have(&a, ORDER_WAKE, 0).away);
    have(&a, TOUCH, 0);
    have(&a, ORDER_SLEEP, 0);
    order(&a, TOUCH, 0);
    EXPECT(!has_report(&a, 500));
    order(&exempt, ORDER_SLEEP, 0);
    EXPECT(await_report(&exempt).status == DEVPOOL_ERROR_UNSUPPORTED);
}

START_TEST(a_turn_in_the_group_that_never_ends_keeps_nobody_away)
{
    char pattern[256];
    glob_t found;
    dp_shared_file file;
    new_swapping_group("32M");
    peer a = start_member(NULL);
    have(&a, GROW, 24 * MIB);
    have(&a, ORDER_SLEEP, 1);
    snprintf(pattern, sizeof pattern, "%s/*.group.SIM-*", getenv("DEVPOOL_DIR"));
    EXPECT(!glob(pattern, 0, NULL, &found));
    OK(dp_shared_file_open(strrchr(found.gl_pathv[0], '/') + 1, &file));
    globfree(&found);
    EXPECT(dp_ledger_post(&file, DP_COLUMN_HELD, 100, 0) && dp_ledger_take_turn(&file, 30 * MIB));
    EXPECT(!have(&a, TOUCH, 0).away);
    dp_shared_file_close(&file);
}

int main(void)
{
    const test_case cases[] = {
        {members_that_fit_run_side_by_side_and_see_the_whole_limit, SIM_ONLY, 0},
        {the_one_that_has_been_idle_longest_gives_only_the_shortfall, SIM_ONLY, 2},
        {a_cache_goes_before_a_live_block, SIM_ONLY, 0},
        {busy_members_all_get_turns, SIM_ONLY, 0},
        {a_busy_member_keeps_the_card_for_its_turn, SIM_ONLY, 0},
        {members_that_wake_together_both_get_in, SIM_ONLY, 0},
        {a_turn_in_the_group_that_never_ends_keeps_nobody_away, SIM_ONLY, 0},
        {one_that_cannot_leave_is_passed_over, SIM_ONLY, 2},
        {what_cannot_move_stays_and_is_named, SIM_ONLY, 2},
        {one_that_cannot_come_back_waits_holding_nothing, SIM_ONLY, 2},
        {without_room_on_the_host_the_allocation_fails_and_nothing_is_lost, SIM_ONLY, 2},
        {two_change_places_where_the_host_holds_little_more_than_one, SIM_ONLY, 0},
        {a_member_that_was_put_to_sleep_stays_until_it_is_woken, SIM_ONLY, 0},
    };
    return run_tests("turns", cases, COUNT(cases));
}
