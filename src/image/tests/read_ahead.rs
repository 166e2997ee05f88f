//! This test has a process of its own, since it counts the bytes that the process reads.

use gpuckpt_image::read_ahead;
use std::{
    fs::{self, File},
    sync::atomic::AtomicBool,
};

const MIB: u64 = 1 << 20;

fn bytes_read() -> u64 {
    let counters = fs::read_to_string("/proc/self/io").unwrap();
    counters.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn only_what_the_page_cache_lacks_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["written", "hole"].map(|name| folder.path().join(name));
    fs::write(&files[0], vec![1; 20 * MIB as usize]).unwrap();
    File::create(&files[1]).unwrap().set_len(5 * MIB).unwrap();
    let before = bytes_read();
    read_ahead(&files, &AtomicBool::new(false));
    assert_eq!((bytes_read() - before) / MIB, 5);
}
