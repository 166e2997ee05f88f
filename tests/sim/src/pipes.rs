//! How a caller reaches the checkpointing thread of a process: as with the real driver, by opening its
//! pipes through `/proc`. That works across pid namespaces, and after CRIU has restored it.

use gpuckpt_cuda::{Code, GpuPair, Uuid};
use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::fd::AsRawFd,
    sync::mpsc,
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

/// The thread's name goes on with the numbers of its two pipes.
const NAME: &str = "simck ";

/// Starts the thread. A request has a tag, so that the answer to a caller that died is passed over.
pub fn serve(answer: fn(u8, &[GpuPair]) -> [u32; 2]) {
    let [(mut requests, kept), (kept_too, mut answers)] = [(); 2].map(|()| io::pipe().unwrap());
    let (name, (started, has_name)) =
        (format!("{NAME}{} {}", kept.as_raw_fd(), kept_too.as_raw_fd()), mpsc::channel());
    let serve = move || -> io::Result<()> {
        let _kept = (kept, kept_too, started.send(()));
        loop {
            let mut head = [0; 6];
            requests.read_exact(&mut head)?;
            let mut pairs = vec![[Uuid::default(); 2]; head[5].into()];
            pairs
                .as_flattened_mut()
                .iter_mut()
                .try_for_each(|uuid| requests.read_exact(&mut uuid.0))?;
            let reply = answer(head[4], &pairs).map(u32::to_le_bytes);
            answers.write_all(&[&head[..4], reply.as_flattened()].concat())?;
        }
    };
    thread::Builder::new().name(name).spawn(serve).unwrap();
    has_name.recv().unwrap();
}

pub struct Target {
    pub thread: i32,
    pipes: [String; 2],
}

pub fn find(pid: u32) -> Result<Target, Code> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).or(Err(Code::OPERATING_SYSTEM))?;
    let target = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let numbers: [&str; 2] = name.strip_prefix(NAME)?.trim().split_once(' ')?.into();
        let pipes = numbers.map(|number| format!("{}/fd/{number}", task.path().display()));
        Some(Target { thread: task.file_name().to_str()?.parse().ok()?, pipes })
    };
    // A thread that it has just started has its name for a moment.
    tasks
        .flatten()
        .filter_map(target)
        .min_by_key(|target| target.thread)
        .ok_or(Code::NOT_INITIALIZED)
}

impl Target {
    pub fn ask(&self, action: u8, pairs: &[GpuPair]) -> io::Result<[u32; 2]> {
        let (mut requests, mut answers) =
            (File::options().write(true).open(&self.pipes[0])?, File::open(&self.pipes[1])?);
        requests.lock()?;
        let tag =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap().subsec_nanos().to_le_bytes();
        let uuids = Vec::from_iter(pairs.as_flattened().iter().flat_map(|uuid| uuid.0));
        requests.write_all(&[&tag[..], &[action, pairs.len() as u8], &uuids].concat())?;
        let mut reply = [[0; 4]; 3];
        while reply[0] != tag {
            answers.read_exact(reply.as_flattened_mut())?;
        }
        // A child that was forked meanwhile has the descriptor too.
        requests.unlock()?;
        Ok([reply[1], reply[2]].map(u32::from_le_bytes))
    }
}
