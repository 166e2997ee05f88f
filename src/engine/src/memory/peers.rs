//! Peer access. The driver grants it for a context's own allocations, and for ours by mapping.

use super::Memory;

use gpuckpt_cuda::{Access, Address, Context, CuResult, Device, Span, Stream, View};
use std::collections::BTreeSet;

/// An owner, a context that may touch its memory, and that context's device.
#[derive(Default)]
pub(super) struct Peers(BTreeSet<(Context, Context, Device)>);

impl Peers {
    fn of(&self, owner: Context) -> impl Iterator<Item = (Context, Device)> {
        self.0
            .iter()
            .filter(move |peer| peer.0 == owner)
            .map(|&(_, context, device)| (context, device))
    }

    /// The mapping of an allocation of `owner` on `device`.
    pub fn view(&self, span: Span, owner: Context, device: Device) -> View {
        View::uniform(
            span,
            self.of(owner).map(|(_, peer)| peer).chain([device]).map(Access::read_write),
        )
    }

    /// The contexts that may touch the memory of `owner`.
    pub fn users(&self, owner: Context) -> Vec<Context> {
        self.of(owner).map(|(peer, _)| peer).chain([owner]).collect()
    }

    pub fn forget(&mut self, context: Context) {
        self.0.retain(|&(owner, peer, _)| owner != context && peer != context);
    }
}

impl Memory {
    /// Follows a `cuCtxEnablePeerAccess` or `cuCtxDisablePeerAccess` that the driver has accepted.
    pub fn set_peer_access(&self, owner: Context, enabled: bool) -> CuResult {
        let (context, device) = self.driver.current()?;
        let mut peers = self.peers.write();
        if enabled {
            peers.0.insert((owner, context, device));
        } else {
            peers.0.remove(&(owner, context, device));
        }
        let allowed = peers.of(owner).any(|(_, peer)| peer == device);
        let access =
            Access { location: device.into(), flags: Access::READ_WRITE * u32::from(allowed) };
        let allocations = self.allocations.read();
        let mut affected =
            allocations.ours.values().filter(|a| a.context == owner && a.device() != device);
        Ok(affected
            .try_for_each(|allocation| self.driver.set_access(allocation.span, &[access]))?)
    }

    /// Queues a copy that the driver has refused, if it would have taken it for its own memory.
    ///
    /// Without peer access, a plain copy reaches another device's `cuMemAlloc` memory but not its
    /// mapped memory. Returns `None` if that is not the case at hand.
    pub fn copy_between_devices(
        &self,
        to: Address,
        from: Address,
        len: usize,
        stream: Stream,
    ) -> Option<CuResult> {
        let (_, current) = self.driver.current().ok()?;
        let allocations = self.allocations.read();
        // Each end's context, and whether it is ours and out of the current device's reach.
        let end = |address: Address| {
            let fits =
                |start: Address, size: usize| Span { address, len }.end() <= start + size as u64;
            if let Some(ours) = allocations.containing(address) {
                let range = ours.range_at(address)?;
                return fits(range.address, range.len)
                    .then_some((ours.context, ours.device() != current));
            }
            let (&start, (left, owner)) = allocations.drivers.range(..=address).next_back()?;
            owner.filter(|_| fits(start, left.size)).map(|owner| (owner, false))
        };
        let ((to_context, to_is_far), (from_context, from_is_far)) = (end(to)?, end(from)?);
        drop(allocations);
        (to_is_far || from_is_far).then(|| {
            Ok(self.driver.copy_peer((to, to_context), (from, from_context), len, stream)?)
        })
    }
}
