//! What one user is shown of the books.

use super::Scheduler;
use crate::{history, policy};
use gpuckpt_protocol::daemon::{Call, Notice, Overview, WaiterView};
use std::{
    sync::mpsc::Sender,
    time::{Duration, Instant},
};

/// How long a query waits for the moves that are under way.
const MOVES_END: Duration = Duration::from_secs(1);

/// An `Overview` or a `Metrics` that has yet to be answered.
pub(super) struct Query {
    pub user: u32,
    pub call: Call,
    pub answer: Sender<Notice>,
    pub since: Instant,
}

impl Scheduler {
    /// A workload runs a moment before its move has ended. Whoever has seen it run must not be shown its old tier.
    pub(super) fn answer_queries(&mut self) {
        let is_calm = self.records.values().all(|record| !record.is_moving);
        let is_due = |query: &mut Query| is_calm || query.since.elapsed() >= MOVES_END;
        for query in Vec::from_iter(self.queries.extract_if(.., is_due)) {
            let _ = query.answer.send(self.report(query.user, &query.call));
        }
    }

    /// The answer to an `Overview` or to `Metrics`.
    fn report(&mut self, user: u32, call: &Call) -> Notice {
        self.refresh(|_| true);
        let visible =
            Vec::from_iter(self.records.values().filter(|it| it.identity.is_visible_to(user)));
        let overview = Overview {
            gpus: self.cards.clone(),
            workloads: visible.iter().map(|record| record.view()).collect(),
            waiters: self.waiters(user),
            moves: self.moves.visible_to(user),
        };
        if *call == Call::Overview {
            return Notice::Overview(overview);
        }
        // A tree's processes that do not share have the same labels as those that do, and no history.
        let figures =
            visible.iter().filter(|it| it.identity.sharing.is_some()).map(|it| &it.figures);
        history::metrics(&overview, figures)
            .map_or_else(|it| Notice::Refused(it.to_string()), Notice::Metrics)
    }

    fn waiters(&self, user: u32) -> Vec<WaiterView> {
        let ledger = self.ledger();
        let order = policy::order(&ledger);
        let mut tickets = Vec::from_iter(self.tickets.iter().map(|(&id, ticket)| {
            (
                order.iter().position(|waiter| waiter.connection == id).unwrap_or(usize::MAX),
                id,
                ticket,
            )
        }));
        tickets.sort_by_key(|(place, ..)| *place);
        let views = tickets.into_iter().filter_map(|(place, id, ticket)| {
            let identity = &self.records[&self.workload_of(id, ticket)?].identity;
            let needs = order.get(place).map(|waiter| ledger.needs(waiter)).unwrap_or_default();
            identity.is_visible_to(user).then(|| WaiterView {
                pid: identity.pid,
                name: identity.name.clone(),
                gpu_bytes: needs.into_iter().map(|(gpu, bytes)| (gpu.into(), bytes)).collect(),
                seconds: ticket.since.elapsed().as_secs_f64(),
                reason: ticket.reason.into(),
            })
        });
        views.collect()
    }
}
