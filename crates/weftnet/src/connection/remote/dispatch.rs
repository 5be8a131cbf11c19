//! Cuts transfers into chunks and sends those: to a device, or as requests to the peer's engine.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::budget::{Budgets, CHUNKS_IN_A_BUDGET, SERVED};
use super::chunk::{Chunk, ChunkMemory, ChunkState};
use super::requests::Requests;
use super::transfer::{ChunkLimits, Transfer};
use crate::Result;
use crate::connection::Io;
use crate::connection::rail_link::RailLink;
use crate::connection::rail_set::RailSet;
use crate::link::PostError;
use crate::memory::{Span, Staging};
use crate::protocol::{ExposureId, Keys, MAX_RAILS, RailId, Reach, Session};

/// The most ranges in a served chunk. Several such chunks can be requested at once.
const SERVED_RANGES: usize = 2048;
/// A staged transfer holds this many full staging buffers, on several rails.
const STAGED_CHUNKS_ON_RAILS: usize = 32;
/// The most that one connection's transfers hold in staging buffers.
const MOST_STAGING_BYTES: usize = 128 << 20;
/// Long transfers leave this much staging memory to short transfers, which would otherwise wait until a long transfer had ended.
const STAGING_FOR_SHORT_TRANSFERS: usize = 32 << 20;

/// Why a transfer's turn has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TurnEnd {
    /// It has nothing more to send until something happens to one of its chunks.
    Idle,
    /// The rails, or the peer's engine, take no more for now.
    NoRoom { has_sent: bool },
    /// Other transfers hold all the staging memory.
    NoStaging,
}

/// Where a transfer's chunks go.
struct Route {
    reach: Reach,
    /// The rails whose budgets it may use.
    rails: ArrayVec<RailId, MAX_RAILS>,
}

impl Route {
    fn of(transfer: &Transfer, session: &Session<Span>, rail_set: &RailSet) -> Self {
        if let Some(reach @ Reach::Keys(keys)) = &transfer.reach {
            // A link that is sealed or has no device uses no keys, whatever the peer has offered.
            let links = rail_set.links.iter().filter(|link| link.link.info.capabilities.has_remote_memory);
            // A rail that was not up when the memory was exposed has no key to it.
            let has_key = |rail: &RailId| session.can_use_keys(*rail) && keys[*rail].is_some();
            let rails = ArrayVec::from_iter(links.map(|link| link.rail).filter(has_key));
            if !rails.is_empty() {
                return Self { reach: reach.clone(), rails };
            }
        }
        Self { reach: Reach::Served, rails: [SERVED].into_iter().collect() }
    }
}

/// What a connection's transfers have in flight, and what they hold.
#[derive(Default)]
pub struct Dispatch {
    pub budgets: Budgets,
    pub requests: Requests,
    pub staging_bytes: usize,
}

impl Dispatch {
    pub fn has_staging_for(&self, transfer: &Transfer) -> bool {
        let is_short = transfer.ranges.bytes() <= Staging::LARGEST;
        self.staging_bytes < MOST_STAGING_BYTES - if is_short { 0 } else { STAGING_FOR_SHORT_TRANSFERS }
    }

    /// Sends as much of an authorized transfer as there is room for.
    pub fn take_turn(
        &mut self,
        io: &Io,
        transfer: &mut Transfer,
        session: &mut Session<Span>,
        rail_set: &mut RailSet,
    ) -> Result<TurnEnd> {
        let route = Route::of(transfer, session, rail_set);
        self.budgets.limit_to(session.larger_window(), &route.rails);
        let (limits, window) = self.limits_for(transfer, &route, rail_set);
        let (exposure, mut has_sent) = (transfer.exposure, false);
        let mut send = |this: &mut Self, context: u64, chunk: &mut Chunk| -> Result<bool> {
            let is_sent = match &route.reach {
                Reach::Served => this.request(session, exposure, context, chunk, io.now),
                Reach::Keys(keys) => this.post(io, &mut rail_set.links, (&route.rails, keys), context, chunk)?,
            };
            has_sent |= is_sent;
            Ok(is_sent)
        };
        for (context, chunk) in transfer.chunks_mut().filter(|(_, chunk)| chunk.state == ChunkState::Ready) {
            if !send(self, context, chunk)? {
                return Ok(TurnEnd::NoRoom { has_sent });
            }
        }
        while transfer.can_cut(window) {
            if transfer.is_staged() && !self.has_staging_for(transfer) {
                return Ok(TurnEnd::NoStaging);
            }
            let (context, chunk) = transfer.cut_chunk(limits, &io.poller.staging)?;
            self.staging_bytes += chunk.staging_bytes();
            if chunk.state == ChunkState::Ready && !send(self, context, chunk)? {
                return Ok(TurnEnd::NoRoom { has_sent });
            }
        }
        Ok(TurnEnd::Idle)
    }

    /// Returns also how many bytes the transfer may have in chunks.
    fn limits_for(&self, transfer: &Transfer, route: &Route, rail_set: &RailSet) -> (ChunkLimits, usize) {
        let bytes = self.budgets.chunk_size(&route.rails);
        // The session cuts a served chunk into pages. One of memory with keys may yet be posted, if their rail comes back.
        let limits = if transfer.reach == Some(Reach::Served) {
            ChunkLimits { bytes, ranges: SERVED_RANGES, is_pinned: false }
        } else {
            let device = rail_set.limits();
            ChunkLimits { bytes: bytes.min(device.max_transfer), ranges: 1, is_pinned: device.pins_memory }
        };
        let window = match (transfer.is_staged(), route.rails.len()) {
            // Chunks are retired in order, so a fast rail needs room to run ahead of a slow one.
            (false, _) => 2 * self.budgets.total(&route.rails),
            (true, 2..) => STAGED_CHUNKS_ON_RAILS * limits.bytes,
            (true, _) => CHUNKS_IN_A_BUDGET * limits.bytes,
        };
        (limits, window)
    }

    /// Returns whether there was room.
    fn request(
        &mut self,
        session: &mut Session<Span>,
        exposure: ExposureId,
        context: u64,
        chunk: &mut Chunk,
        now: Instant,
    ) -> bool {
        let has_room = self.budgets.has_room(SERVED) && self.requests.has_room_for(chunk);
        if has_room {
            self.requests.send(session, exposure, chunk, context);
            chunk.state = ChunkState::InFlight(SERVED, self.budgets.handle_sent(SERVED, chunk.len, now));
        }
        has_room
    }

    /// Posts a chunk on the rail that has the least in flight. Returns whether any had room.
    fn post(
        &mut self,
        io: &Io,
        links: &mut [RailLink],
        (rails, keys): (&[RailId], &Keys),
        context: u64,
        chunk: &mut Chunk,
    ) -> Result<bool> {
        let has_room = |link: &&mut RailLink| {
            rails.contains(&link.rail)
                && self.budgets.has_room(link.rail)
                && self.budgets.chunks_in_flight(link.rail) < link.most_chunks()
        };
        let chosen = links.iter_mut().filter(has_room).min_by_key(|link| self.budgets.bytes_in_flight(link.rail));
        let Some(RailLink { rail, link, .. }) = chosen else { return Ok(false) };
        let (Some(start), Some((offset, len))) = (keys[*rail], chunk.local_runs().next()) else { return Ok(false) };
        let Some(device) = link.device() else { return Ok(false) };
        let at = start.plus(chunk.ranges[0].remote_offset);
        let posted = match &chunk.memory {
            ChunkMemory::Target(into) => device.read(&into.slice(offset, len), at, context),
            ChunkMemory::Source(from) => device.write(&from.slice(offset, len), at, true, context),
            ChunkMemory::Unfilled(_) => return Ok(false),
        };
        match posted {
            Ok(()) => {}
            Err(PostError::Busy) => return Ok(false),
            Err(PostError::Failed(error)) => return Err(error),
        }
        chunk.state = ChunkState::InFlight(*rail, self.budgets.handle_sent(*rail, len, io.now));
        Ok(true)
    }
}
