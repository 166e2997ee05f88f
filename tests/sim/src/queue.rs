//! Runs one stream's work in order, on a thread that lives while there is any.

use crate::world::world;
use gpuckpt_cuda::{Context, CuResult};
use parking_lot::{Condvar, Mutex};
use std::{collections::VecDeque, sync::Arc, thread};

/// A kernel, a copy or a wait. A graph runs it again and again.
pub type Work = Arc<dyn Fn() -> CuResult + Send + Sync>;

#[derive(Default)]
struct State {
    /// The first is running.
    pending: VecDeque<Work>,
    done: usize,
}

pub struct Queue {
    context: Context,
    state: Mutex<State>,
    progressed: Condvar,
}

/// A point in a queue.
#[derive(Clone)]
pub struct Marker(Arc<Queue>, usize);

impl Queue {
    pub fn new(context: Context) -> Arc<Self> {
        Arc::new(Self { context, state: Mutex::default(), progressed: Condvar::new() })
    }

    pub fn push(self: &Arc<Self>, work: Work) {
        let mut state = self.state.lock();
        state.pending.push_back(work);
        if state.pending.len() == 1 {
            let queue = self.clone();
            thread::Builder::new().name("sim-stream".into()).spawn(move || queue.run()).unwrap();
        }
    }

    pub fn marker(self: &Arc<Self>) -> Marker {
        let state = self.state.lock();
        Marker(self.clone(), state.done + state.pending.len())
    }

    fn run(&self) {
        let mut next = self.state.lock().pending.front().cloned();
        while let Some(work) = next {
            if let Err(fault) = work() {
                world().contexts.entry(self.context).and_modify(|state| state.fault = Some(fault));
            }
            drop(work);
            let mut state = self.state.lock();
            state.pending.pop_front();
            state.done += 1;
            self.progressed.notify_all();
            next = state.pending.front().cloned();
        }
    }
}

impl Marker {
    pub fn is_reached(&self) -> bool {
        self.0.state.lock().done >= self.1
    }

    pub fn wait(&self) {
        self.0.progressed.wait_while(&mut self.0.state.lock(), |state| state.done < self.1);
    }

    /// Work that waits for this point.
    pub fn into_work(self) -> Work {
        Arc::new(move || {
            self.wait();
            Ok(())
        })
    }
}
