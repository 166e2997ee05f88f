//! Counts what each of several parties has under way, so that none takes all.

use parking_lot::Mutex;
use std::collections::BTreeMap;

/// A party that has nothing takes no room in it.
#[derive(Default)]
pub struct Tally<K>(Mutex<BTreeMap<K, usize>>);

impl<K: Ord + Copy> Tally<K> {
    /// Counts one more for the `party` while `work` runs, which gets that count.
    pub fn during<T>(&self, party: K, work: impl FnOnce(usize) -> T) -> T {
        let count = *self.0.lock().entry(party).and_modify(|count| *count += 1).or_insert(1);
        let result = work(count);
        self.0.lock().retain(|of, count| {
            *count -= usize::from(*of == party);
            *count > 0
        });
        result
    }
}
