//! Lets the copies follow the mapping of the memory, which goes in address order.

use gpuckpt_cuda::Address;
use parking_lot::{Condvar, Mutex};

/// How far the mapping has come, and whether it has ended.
#[derive(Default)]
pub struct Frontier {
    state: Mutex<(Address, bool)>,
    moved: Condvar,
}

impl Frontier {
    /// Runs `map`, which reports the address up to which it has come.
    pub fn follow<T>(&self, map: impl FnOnce(&dyn Fn(Address)) -> T) -> T {
        let _ended = EndsMapping(self);
        map(&|address| {
            self.state.lock().0 = address;
            self.moved.notify_all();
        })
    }

    /// Returns whether everything below `address` got mapped.
    pub fn wait_for(&self, address: Address) -> bool {
        let mut state = self.state.lock();
        self.moved.wait_while(&mut state, |(mapped, ended)| *mapped < address && !*ended);
        state.0 >= address
    }
}

/// Frees the waiting lanes however the mapping ends.
struct EndsMapping<'a>(&'a Frontier);

impl Drop for EndsMapping<'_> {
    fn drop(&mut self) {
        self.0.state.lock().1 = true;
        self.0.moved.notify_all();
    }
}
