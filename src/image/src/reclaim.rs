//! Tells whether the kernel has taken pages of a reclaimable buffer.
//!
//! A page that it takes turns to zeros, so bytes are whole if no more of their pages are all zeros
//! than before.

use crate::PAGE;

/// How many of the pages hold only zeros.
pub fn zero_pages(bytes: &[u8]) -> usize {
    let is_zero = |page: &&[u8]| page.chunks(64).all(|line| line == [0; 64]);
    bytes.chunks(PAGE).filter(is_zero).count()
}

/// Undoes [`make_reclaimable`](crate::HostBuffer::make_reclaimable) for whole pages, and changes
/// no byte.
pub fn take_back(bytes: &mut [u8]) {
    for byte in bytes.iter_mut().step_by(PAGE) {
        // A load and a store could write an old byte into a page that was taken between them, and
        // the compiler drops an atomic operation that changes nothing.
        // SAFETY: the byte is borrowed for writing.
        unsafe { std::arch::asm!("or byte ptr [{}], 0", in(reg) byte, options(nostack)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostBuffer;

    /// Has the kernel do at once what it does when memory runs short.
    fn press(bytes: &[u8]) {
        // SAFETY: it is whole pages of our own, in which any value is valid.
        unsafe { libc::madvise(bytes.as_ptr().cast_mut().cast(), bytes.len(), libc::MADV_PAGEOUT) };
    }

    #[test]
    fn a_page_with_one_bit_anywhere_is_not_zero() {
        let mut bytes = vec![0; 3 * PAGE];
        assert_eq!(zero_pages(&bytes), 3);
        (bytes[0], bytes[2 * PAGE - 1]) = (1, 128);
        assert_eq!(zero_pages(&bytes), 1);
    }

    #[test]
    fn pages_that_are_taken_back_outlast_a_lack_of_memory() {
        let mut buffer = HostBuffer::new(4 << 20, None).unwrap();
        buffer.fill(7);
        buffer.make_reclaimable();
        take_back(&mut buffer);
        press(&buffer);
        assert!(buffer.iter().all(|&byte| byte == 7));
    }
}
