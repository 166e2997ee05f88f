use super::*;
use crate::ledger::Allocation;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

/// Its headroom is 100.
const TOTAL: u64 = 6400;
const CONTEXT: u64 = 200;
const TURN: Duration = Duration::from_secs(5);
const BUSY: Activity = Activity::Busy(Duration::from_secs(60));

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A workload that has `memory` of its `tracked` bytes on the card, and runs if that is all.
fn workload(tracked: u64, memory: u64, activity: Activity, unused: u64) -> Workload {
    let hold =
        Hold { tracked, memory, context: CONTEXT, missing: tracked - memory, ..Hold::default() };
    Workload {
        priority: 0,
        holds: BTreeMap::from([("A".into(), hold)]),
        activity,
        unused_for: seconds(unused),
        running_for: (tracked == memory).then_some(TURN),
        turn: TURN,
        keeps_context: false,
        image_bytes: tracked,
    }
}

fn used(ledger: &Ledger) -> u64 {
    ledger.workloads.values().map(|it| it.holds["A"].memory + it.holds["A"].context).sum()
}

/// The workloads get the ids 0, 1 and so on.
fn ledger(workloads: impl IntoIterator<Item = Workload>) -> Ledger {
    let mut ledger =
        Ledger { workloads: (0..).zip(workloads).collect(), turn: TURN, ..Ledger::default() };
    let free_bytes = TOTAL.saturating_sub(used(&ledger));
    ledger.cards.push(Card { uuid: "A".into(), total_bytes: TOTAL, free_bytes, ..Card::default() });
    ledger
}

fn waiter(workload: WorkloadId, bytes: Option<u64>, waited: u64) -> Waiter {
    let allocation = bytes.map(|bytes| Allocation { gpu: "A".into(), bytes });
    Waiter { connection: workload, workload, allocation, failures: 0, waited: seconds(waited) }
}

fn first_asks(ledger: &Ledger, bytes: Option<u64>) -> Decision {
    decide(ledger, &waiter(0, bytes, 0), &BTreeSet::new())
}

/// Each eviction as a workload, its bytes, and whether its context goes.
fn go(evictions: &[(WorkloadId, u64, bool)]) -> Decision {
    let eviction = |&(id, bytes, drops_context): &(_, u64, _)| {
        (
            id,
            Eviction {
                bytes: (bytes > 0).then(|| ("A".into(), bytes)).into_iter().collect(),
                drops_context,
                drops_stacks: false,
            },
        )
    };
    Decision::Go(evictions.iter().map(eviction).collect())
}

#[test]
fn the_least_recently_used_give_up_only_what_is_needed() {
    let idle = |unused| workload(2000, 2000, Activity::Idle, unused);
    let ledger = ledger([workload(0, 0, BUSY, 0), idle(10), idle(20)]);
    assert_eq!(first_asks(&ledger, Some(1700)), go(&[]));
    assert_eq!(first_asks(&ledger, Some(2000)), go(&[(2, 300, false)]));
    assert_eq!(first_asks(&ledger, Some(4000)), go(&[(1, 300, false), (2, 2000, false)]));
    assert_eq!(first_asks(&ledger, Some(5800)), go(&[(1, 2000, false), (2, 2000, true)]));
    assert_eq!(first_asks(&ledger, Some(6200)), go(&[(1, 2000, true), (2, 2000, true)]));
    assert_eq!(first_asks(&ledger, Some(TOTAL + 1)), Decision::Never);
}

fn changed(mut workload: Workload, change: impl Fn(&mut Hold)) -> Workload {
    workload.holds.values_mut().for_each(change);
    workload
}

#[test]
fn a_cache_leaves_before_older_weights_but_a_few_zeros_stop_nobody() {
    let trimmed = |unused| workload(3000, 1000, Activity::Idle, unused);
    let beside = |sparse| {
        let latest = changed(workload(3000, 3000, Activity::Idle, 0), |it| it.sparse = sparse);
        first_asks(&ledger([trimmed(5), trimmed(9), latest]), None)
    };
    assert_eq!(beside(2000), go(&[(2, 1300, false)]));
    assert_eq!(beside(1000), go(&[(1, 300, false), (2, 1000, false)]));
    assert_eq!(beside(10), go(&[(1, 1000, false), (2, 300, false)]));
}

#[test]
fn a_cache_that_is_about_to_be_idle_is_waited_for_but_not_for_long() {
    let (rest, away) =
        (Duration::from_millis(5), |unused| workload(3000, 1500, Activity::Idle, unused));
    let latest = changed(workload(2000, 2000, Activity::Busy(rest), 0), |it| it.sparse = 1500);
    let ledger = ledger([away(5), away(9), latest]);
    assert_eq!(first_asks(&ledger, None), Decision::Wait(rest));
    assert_eq!(decide(&ledger, &waiter(0, None, 1), &BTreeSet::new()), go(&[(1, 800, false)]));
}

#[test]
fn stacks_leave_before_any_context() {
    let away = |unused| changed(workload(10, 0, Activity::Idle, unused), |it| it.stacks = 100);
    let ledger = ledger([workload(0, 0, BUSY, 0), away(3), away(2), away(1)]);
    let outcome = |lacking: u64| {
        let Decision::Go(evictions) = first_asks(&ledger, Some(5500 + lacking)) else { panic!() };
        Vec::from_iter(evictions.values().map(|it| (it.drops_stacks, it.drops_context)))
    };
    let (stacks, context) = ((true, false), (false, true));
    assert_eq!(outcome(100), [stacks]);
    assert_eq!(outcome(300), [stacks; 3]);
    assert_eq!(outcome(301), [context, stacks, stacks]);
    assert_eq!(outcome(600), [context; 3]);
}

#[test]
fn a_busy_workload_keeps_its_turn_and_a_higher_priority_keeps_more() {
    let decision = |running, priority| {
        let busy = Workload {
            running_for: Some(seconds(running)),
            priority,
            ..workload(4000, 4000, BUSY, 0)
        };
        first_asks(&ledger([workload(4000, 0, Activity::Idle, 9), busy]), None)
    };
    assert_eq!(decision(2, 0), Decision::Wait(seconds(3)));
    assert_eq!(decision(5, 0), go(&[(1, 2100, false)]));
    assert_eq!(decision(5, 2), Decision::Wait(seconds(10)));
}

#[test]
fn an_idle_context_goes_before_a_busy_workloads_memory() {
    let away = |unused| workload(1800, 0, Activity::Idle, unused);
    assert_eq!(
        first_asks(&ledger([away(0), workload(4000, 4000, BUSY, 0), away(9)]), None),
        go(&[(2, 0, true)])
    );
    let pinned = Workload { keeps_context: true, ..away(9) };
    assert_eq!(
        first_asks(&ledger([away(0), workload(4000, 4000, BUSY, 0), pinned]), None),
        go(&[(1, 100, false)])
    );
}

#[test]
fn two_that_wait_for_each_others_memory_do_not_wait_out_a_turn() {
    let half =
        |running| Workload { running_for: Some(seconds(running)), ..workload(3000, 3000, BUSY, 0) };
    let mut ledger = ledger([half(1), half(2)]);
    ledger.waiters = vec![waiter(0, Some(500), 1), waiter(1, Some(500), 0)];
    assert_eq!(order(&ledger)[0].workload, 1, "its turn began first");
    assert_eq!(decide(&ledger, &ledger.waiters[1], &BTreeSet::from([0])), go(&[(0, 600, false)]));
}

#[test]
fn what_others_cannot_free_is_refused_and_what_they_cannot_free_now_is_not() {
    let mut ledger = ledger([workload(0, 0, BUSY, 0), workload(2000, 2000, Activity::Stuck, 0)]);
    ledger.cards[0].free_bytes = 1000;
    assert_eq!(first_asks(&ledger, Some(3000)), Decision::Stuck);
    assert_eq!(first_asks(&ledger, Some(4000)), Decision::Never);
    assert_eq!(first_asks(&ledger, Some(1000)), go(&[]), "it does without headroom");
}

#[test]
fn an_allocation_that_keeps_failing_gets_more_until_there_is_no_more() {
    let failing = Waiter { failures: 2, ..waiter(0, Some(0), 0) };
    let decision = |others: &[Workload]| {
        let workloads = [workload(0, 0, BUSY, 0)].into_iter().chain(others.iter().cloned());
        decide(&ledger(workloads), &failing, &BTreeSet::new())
    };
    assert_eq!(decision(&[workload(5500, 5500, Activity::Idle, 0)]), go(&[(1, 600, false)]));
    assert_eq!(decision(&[]), Decision::Never);
}

#[test]
fn a_priority_counts_as_turns_of_waiting() {
    let away = |priority| Workload { priority, ..workload(4000, 0, Activity::Idle, 0) };
    let mut ledger = ledger([away(0), away(0), away(2)]);
    ledger.waiters = vec![waiter(0, None, 9), waiter(1, None, 11), waiter(2, None, 0)];
    assert_eq!(Vec::from_iter(order(&ledger).iter().map(|it| it.workload)), [1, 2, 0]);
}

#[test]
fn the_image_that_is_spilled_is_the_oldest_that_nobody_waits_for() {
    let away = |unused| workload(10, 0, Activity::Idle, unused);
    let mut ledger = ledger([away(1), away(2), away(3), workload(10, 10, Activity::Idle, 4)]);
    ledger.waiters.push(waiter(2, None, 0));
    assert_eq!(next_to_spill(&ledger), Some(1));
}

/// Carries evictions out as the processes would, and then brings workload `id` back.
fn carry_out(ledger: &mut Ledger, evictions: &Evictions, id: WorkloadId) {
    for (victim, eviction) in evictions {
        let workload = ledger.workloads.get_mut(victim).unwrap();
        let hold = workload.holds.get_mut("A").unwrap();
        hold.memory -= eviction.bytes.get("A").copied().unwrap_or(0);
        if eviction.drops_context {
            assert!(hold.memory == 0 && !workload.keeps_context);
            hold.context = 0;
        }
        hold.missing = hold.tracked - hold.memory + CONTEXT - hold.context;
        (workload.running_for, workload.activity) = (None, Activity::Idle);
    }
    let workload = ledger.workloads.get_mut(&id).unwrap();
    let hold = workload.holds.get_mut("A").unwrap();
    *hold = Hold { memory: hold.tracked, context: CONTEXT, missing: 0, ..*hold };
    (workload.running_for, workload.activity) = (Some(Duration::ZERO), BUSY);
    ledger.cards[0].free_bytes = TOTAL.checked_sub(used(ledger)).expect("the card is overfull");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each workload has a size, a priority, and a trace of the seconds in which it wants the GPU.
    #[test]
    fn in_any_trace_nobody_starves_nothing_thrashes_and_no_more_leaves_than_must(
        plans in vec((1..TOTAL - CONTEXT, 0..3u32, vec(prop::bool::weighted(0.8), 400)), 2..7),
    ) {
        let absent = |&(tracked, priority, _): &(u64, u32, _)| {
            let hold = Hold { tracked, memory: 0, context: 0, missing: tracked + CONTEXT, ..Hold::default() };
            Workload { priority, holds: BTreeMap::from([("A".into(), hold)]), ..workload(1, 0, Activity::Idle, 0) }
        };
        let mut ledger = ledger(plans.iter().map(absent));
        let highest = plans.iter().map(|plan| plan.1).max().unwrap_or(0);
        // Others can overtake for `highest` turns, and then each has at most one of the longest turns.
        let bound = TURN * (highest + (1 + highest) * plans.len() as u32);
        for second in 0..400 {
            for ((&id, workload), (.., wants)) in ledger.workloads.iter_mut().zip(&plans) {
                let runs = workload.running_for.is_some();
                workload.activity = if runs && wants[second] { BUSY } else { Activity::Idle };
                workload.unused_for = if runs && wants[second] { seconds(0) } else { workload.unused_for + seconds(1) };
                workload.running_for = workload.running_for.map(|time| time + seconds(1));
                if wants[second] && !runs && ledger.waiters.iter().all(|it| it.workload != id) {
                    ledger.waiters.push(waiter(id, None, 0));
                }
            }
            while let Some(&head) = order(&ledger).first() {
                let (id, decision) = (head.workload, decide(&ledger, head, &BTreeSet::new()));
                let Decision::Go(evictions) = decision else {
                    prop_assert!(matches!(decision, Decision::Wait(_)), "{decision:?}");
                    break;
                };
                for victim in evictions.keys().map(|id| &ledger.workloads[id]) {
                    prop_assert!(victim.activity == Activity::Idle || victim.running_for >= Some(TURN));
                }
                carry_out(&mut ledger, &evictions, id);
                prop_assert!(evictions.is_empty() || ledger.cards[0].free_bytes < headroom(TOTAL) + CONTEXT);
                ledger.waiters.retain(|it| it.workload != id);
            }
            for waiter in &mut ledger.waiters {
                waiter.waited += seconds(1);
                prop_assert!(waiter.waited <= bound);
            }
        }
    }
}
