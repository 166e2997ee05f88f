//! Modules, and the kernels of `tools/devkit/kernels.ptx` on the CPU. A module's code is not looked at.

use crate::{
    Host, Out, Text, codec, copy, ensure,
    memory::{READ, WRITE},
    put,
    world::world,
};
use gpuckpt_cuda::{Address, Code, CuResult, Device, Span, Stream};
use std::{sync::Arc, time::Duration};

/// Every kernel takes four 64-bit parameters.
type Kernel = fn(Device, [u64; 4]) -> CuResult;

const KERNELS: &[(&str, Kernel)] = &[
    ("fill", |device, [address, count, seed, _]| {
        each_word(device, address, count, WRITE, |index, _| mix(seed.wrapping_add(index)))
    }),
    ("stir", |device, [address, count, salt, _]| {
        each_word(device, address, count, WRITE, |_, word| mix(word.wrapping_add(salt)))
    }),
    ("check", |device, [address, count, seed, counter]| {
        let mut wrong = 0;
        each_word(device, address, count, READ, |index, word| {
            wrong += u64::from(word != mix(seed.wrapping_add(index)));
            word
        })?;
        each_word(device, counter, 1, WRITE, |_, before| before + wrong)
    }),
    ("spin", |_, [_, _, nanoseconds, _]| {
        std::thread::sleep(Duration::from_nanos(nanoseconds));
        Ok(())
    }),
    // A collective of two ranks, each with a word. It exists only here.
    ("meet", |device, [words, rank, step, _]| {
        each_word(device, words + 8 * rank, 1, WRITE, |_, _| step)?;
        let mut theirs = 0;
        while theirs < step {
            std::thread::sleep(Duration::from_micros(100));
            each_word(device, words + 8 * (1 - rank), 1, READ, |_, word| {
                theirs = word;
                word
            })?;
        }
        Ok(())
    }),
];

/// The handle of gpuckpt's `pull`, which follows those of all other kernels.
const PULL: usize = 1 + KERNELS.len() + codec::KERNELS.len();

/// SplitMix64's output function.
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

fn each_word(
    device: Device,
    address: Address,
    count: u64,
    access: u32,
    mut new: impl FnMut(u64, u64) -> u64,
) -> CuResult {
    let span = Span { address, len: count as usize * 8 };
    let pieces = world().resolve(span, device, access).ok_or(Code::ILLEGAL_ADDRESS)?;
    pieces.each(|offset, piece| {
        for (index, word) in (offset as u64 / 8..).zip(piece.as_chunks_mut().0) {
            let value = new(index, u64::from_le_bytes(*word));
            if access == WRITE {
                *word = value.to_le_bytes();
            }
        }
    });
    Ok(())
}

fn memset<const N: usize>(span: Span, value: [u8; N], stream: Stream) -> gpuckpt_cuda::CuResult {
    let mut locked = world();
    let (_, device) = locked.current()?;
    locked.resolve(span, device, WRITE).ok_or(Code::INVALID_VALUE)?;
    locked.submit(
        stream,
        Arc::new(move || {
            let pieces = world().resolve(span, device, WRITE).ok_or(Code::ILLEGAL_ADDRESS)?;
            pieces.each(|_, piece| piece.as_chunks_mut().0.fill(value));
            Ok(())
        }),
    )
}

api! {
    fn cuModuleLoadData(module: Out<usize>, _code: Host) {
        let mut world = world();
        let (context, _) = world.current()?;
        world.modules.push(context);
        put(module, 1)
    }

    fn cuModuleUnload(_module: usize) {
        let mut world = world();
        let (context, _) = world.current()?;
        let place = world.modules.iter().position(|&owner| owner == context);
        place.map(|place| _ = world.modules.remove(place)).ok_or(Code::INVALID_HANDLE)
    }

    fn cuLinkCreate_v2(_count: u32, _options: usize, _values: usize, link: Out<usize>) {
        world().current().and_then(|_| put(link, 1))
    }

    /// As the real one does, it takes the loader's lock.
    fn cuLinkAddData_v2(_link: usize, _kind: u32, text: Text) {
        // SAFETY: the name is a C string, and the library is loaded already.
        unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW) };
        ensure(text.read().contains(".entry"), Code::INVALID_VALUE)
    }

    fn cuLinkComplete(_link: usize, code: Out<*const u8>, size: Out<usize>) {
        put(code, b"cubin".as_ptr()).and(put(size, 5))
    }

    fn cuLinkDestroy(_link: usize) {
        Ok(())
    }

    fn cuMemsetD8_v2(address: Address, byte: u8, len: usize) {
        memset(Span { address, len }, [byte], Stream::LEGACY)
    }

    fn cuMemsetD32_v2(address: Address, word: u32, count: usize) {
        memset(Span { address, len: 4 * count }, word.to_le_bytes(), Stream::LEGACY)
    }

    fn cuMemsetD8Async(address: Address, byte: u8, len: usize, stream: Stream) {
        memset(Span { address, len }, [byte], stream)
    }

    fn cuMemsetD32Async(address: Address, word: u32, count: usize, stream: Stream) {
        memset(Span { address, len: 4 * count }, word.to_le_bytes(), stream)
    }

    fn cuStreamWriteValue32_v2(stream: Stream, address: Address, value: u32, _flags: u32) {
        memset(Span { address, len: 4 }, value.to_le_bytes(), stream)
    }

    /// Whatever the flags, it waits for at least `value`.
    fn cuStreamWaitValue32_v2(stream: Stream, address: Address, value: u32, _flags: u32) {
        let mut locked = world();
        let (_, device) = locked.current()?;
        locked.submit(stream, Arc::new(move || loop {
            let word = world().resolve(Span { address, len: 4 }, device, READ).ok_or(Code::ILLEGAL_ADDRESS)?;
            if word.whole(|bytes| u32::from_le_bytes(bytes.as_chunks().0[0])) >= Some(value) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_micros(100));
        }))
    }

    fn cuModuleGetFunction(function: Out<usize>, _module: usize, name: Text) {
        let name = name.read();
        let mut names = KERNELS.iter().map(|kernel| kernel.0).chain(codec::KERNELS.map(|kernel| kernel.0));
        let place = names.position(|known| known == name).map(|place| 1 + place);
        put(function, place.or((name == "pull").then_some(PULL)).ok_or(Code::NOT_FOUND)?)
    }

    fn cuLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared: u32, stream: Stream, parameters: Host, extra: usize
    ) {
        ensure(![grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0) && extra == 0, Code::INVALID_VALUE)?;
        let mut world = world();
        let (_, device) = world.current()?;
        if function == PULL {
            let pull = parameters.read::<Host>().read();
            return world.submit(stream, Arc::new(move || copy::pull(device, pull)));
        }
        if let Some(&(_, kernel)) = codec::KERNELS.get(function.wrapping_sub(1 + KERNELS.len())) {
            let batch = parameters.read::<Host>().read();
            return world.submit(stream, Arc::new(move || codec::run(kernel, device, &batch)));
        }
        let (_, kernel) = *KERNELS.get(function.wrapping_sub(1)).ok_or(Code::INVALID_HANDLE)?;
        let parameters = parameters.read::<[Host; 4]>().map(Host::read);
        world.submit(stream, Arc::new(move || kernel(device, parameters)))
    }
}
