//! `cuGetProcAddress`.

use crate::{
    Out, Text, checkpoint, context, copy, ensure, kernel, memory, pointer, pool, put, sharing,
    stream, vmm,
};
use gpuckpt_cuda::Code;

const TABLES: &[&[(&str, *const ())]] = &[
    TABLE,
    checkpoint::TABLE,
    context::TABLE,
    copy::TABLE,
    kernel::TABLE,
    memory::TABLE,
    pointer::TABLE,
    pool::TABLE,
    sharing::TABLE,
    vmm::TABLE,
    stream::TABLE,
];
const PER_THREAD_STREAM: u64 = 2;

/// The newest ABI that `version` knows, or 0.
fn find(name: &str, version: i32, flags: u64) -> usize {
    let v2_since = match name {
        "cuGetProcAddress" => 12000,
        "cuCtxGetDevice" => 13000,
        _ => 3020,
    };
    let versions = if version >= v2_since { &["_v2", ""][..] } else { &[""] };
    let variants = if flags == PER_THREAD_STREAM { &["_ptsz", ""][..] } else { &[""] };
    let mut names = versions
        .iter()
        .flat_map(|v| variants.iter().map(move |variant| format!("{name}{v}{variant}")));
    let known = |name: String| TABLES.iter().copied().flatten().find(|(known, _)| *known == name);
    names.find_map(known).map_or(0, |(_, function)| function.expose_provenance())
}

api! {
    fn cuGetProcAddress(name: Text, function: Out<usize>, version: i32, flags: u64) {
        let found = find(&name.read(), version, flags);
        put(function, found).and(ensure(found != 0, Code::NOT_FOUND))
    }

    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, version: i32, flags: u64, status: Out<u32>) {
        let found = find(&name.read(), version, flags);
        let _ = put(status, (found == 0).into());
        put(function, found)
    }

    /// Stands for a function of a later driver. Its result shows that every argument arrived.
    fn cuFutureFunction(
        sum: Out<f64>, a: i64, b: i64, c: i64, d: i64, e: i64, f: i64, g: i64, h: i64, i: i64, x: f32, y: f64
    ) {
        let digits = [a, b, c, d, e, f, g, h, i].iter().fold(0, |sum, digit| sum * 10 + digit);
        put(sum, digits as f64 + f64::from(x) - y)
    }
}
