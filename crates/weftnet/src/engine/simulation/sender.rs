//! A user's sending, in every way that there is.

use std::collections::VecDeque;

use super::ledger::{Message, SharedDirection, UserMemory, pick_bytes};
use super::user::Handle;
use crate::connection::{Outgoing, Overflow, Quickly, Status};
use crate::link::PollScope;
use crate::memory::{Part, Span};
use crate::progress::PagePolicy;
use crate::protocol::{LARGE_MESSAGE, MAX_TAG};
use crate::seeded::cover;
use crate::{ErrorKind, Result};

enum Way {
    Pack,
    /// In two parts, the first of this length.
    Copy {
        split: usize,
        overflow: Overflow,
    },
    /// After a copied header of this length.
    ZeroCopy {
        header: usize,
    },
    /// From a buffer of the pool, once it has one.
    Lent(Option<Span>),
}

struct Send {
    message: Message,
    way: Way,
    taken: Option<usize>,
}

pub struct Sender {
    is_sole_writer: bool,
    direction: SharedDirection,
    messages_left: usize,
    current: Option<Send>,
    /// It does nothing until a `writable` notice.
    pub is_blocked: bool,
    /// The numbers of the zero-copy sends that are unfinished, with their memory.
    zero_copy: VecDeque<(u64, UserMemory)>,
    /// It sends nothing until this many messages are acknowledged.
    flush_target: Option<u64>,
}

impl Sender {
    pub fn new(direction: SharedDirection, messages_left: usize, is_sole_writer: bool) -> Self {
        direction.borrow_mut().is_all_sent = messages_left == 0;
        Self {
            direction,
            is_sole_writer,
            messages_left,
            current: None,
            is_blocked: false,
            zero_copy: VecDeque::new(),
            flush_target: None,
        }
    }

    pub fn is_done(&self) -> bool {
        self.messages_left == 0
    }

    pub fn can_act(&self) -> bool {
        let has_notice = !self.direction.borrow().due_notices.is_empty();
        (!self.is_done() || has_notice) && !self.is_blocked && self.flush_target.is_none()
    }

    pub fn has_unfinished_zero_copy(&self) -> bool {
        !self.zero_copy.is_empty()
    }

    /// Lets go of a buffer that it may hold.
    pub fn drop_current(&mut self) {
        self.current = None;
    }

    pub fn handle_status(&mut self, status: Status) {
        self.direction.borrow_mut().acknowledged = status.acknowledged;
        self.flush_target.take_if(|target| *target <= status.acknowledged);
        while let Some((_, memory)) = self.zero_copy.front().filter(|(number, _)| *number <= status.zero_copy_completed)
        {
            cover("a zero-copy send completes");
            memory.reuse();
            self.zero_copy.pop_front();
        }
    }

    pub fn act(&mut self, handle: &mut Handle<'_>) {
        // A notice is the next message that begins, or one more if none is left.
        self.messages_left = self.messages_left.max(1);
        let mut send = self.current.take().unwrap_or_else(|| pick_send(handle, self.is_sole_writer));
        let had_begun = send.taken.is_some();
        let outcome = self.attempt(handle, &mut send);
        if send.taken.is_some() && !had_begun {
            let direction = &mut *self.direction.borrow_mut();
            direction
                .notices
                .extend(direction.due_notices.pop_front().map(|transfer| (direction.sent.len(), transfer)));
            direction.sent.push(send.message);
        }
        if let Err(error) = outcome {
            let is_refused = error.kind() == ErrorKind::Closed && self.direction.borrow().is_unwanted;
            assert!(is_refused || handle.scenario.is_fatal, "a send failed: {error}");
            cover("a send is refused");
            self.messages_left = 0;
            self.direction.borrow_mut().due_notices.clear();
        } else if send.taken == Some(send.message.bytes.len()) {
            self.messages_left -= 1;
            if handle.random.one_in(15) {
                self.flush_target = Some(handle.update(|connection| connection.flush()));
                self.handle_status(handle.connection().status());
            }
        } else if send.taken.is_none() && handle.random.one_in(6) {
            cover("a send is cancelled");
            drop(send);
            handle.update(|connection| connection.cancel_send());
        } else {
            cover("a send waits");
            (self.current, self.is_blocked) = (Some(send), true);
        }
        self.direction.borrow_mut().is_all_sent = self.is_done();
    }

    /// Sets `send.taken` as far as it gets.
    fn attempt(&mut self, Handle { shared, random, .. }: &mut Handle<'_>, send: &mut Send) -> Result<()> {
        let Message { bytes, tag } = send.message;
        if let Way::Pack = send.way {
            let page = self.is_sole_writer.then(|| shared.open_page());
            let outcome = match &page {
                Some(page) => shared.send_quickly_as_sole_writer(page.as_ref(), bytes, tag),
                None => shared.send_quickly(bytes, tag, || true),
            };
            match outcome {
                Quickly::Refused => send.way = Way::Copy { split: 0, overflow: Overflow::StageUpToLimit },
                Quickly::Packed => cover(if page.is_some() { "a sole writer packs" } else { "a message is packed" }),
                Quickly::Sent => cover("a message leaves alone"),
            }
        }
        let is_sent = match &mut send.way {
            Way::Pack => true,
            &mut Way::Copy { split, overflow } => {
                let parts = [bytes[..split].into(), bytes[split..].into()];
                let mut message = Outgoing::new(&parts, tag, overflow, send.taken);
                while let Some(room) = shared.advance_send(&mut message)? {
                    // As another thread of a Rust program may.
                    if random.one_in(4) {
                        cover("a poll comes while a message is copied");
                        shared.poller().poll(PagePolicy::Release, PollScope::Data);
                    }
                    message.copy_into(room);
                }
                send.taken = message.taken;
                return Ok(());
            }
            &mut Way::ZeroCopy { header } => {
                let memory = UserMemory::holding(&bytes[header..]);
                let parts = vec![Part::Copied(bytes[..header].into()), Part::Uncopied(memory.target().freeze())];
                let number = shared.send_zero_copy(parts, tag)?;
                self.zero_copy.extend(number.map(|number| (number, memory)));
                number.is_some()
            }
            Way::Lent(filled) => {
                if filled.is_none() {
                    *filled = shared.acquire_buffer()?.map(|buffer| buffer.into_copy_of(bytes.into()));
                }
                let Some(span) = filled.clone() else { return Ok(()) };
                if shared.send_zero_copy(vec![Part::Uncopied(span)], tag)?.is_none() {
                    return Ok(());
                }
                cover("a lent buffer is sent");
                // The connection is to see that the buffer has been let go.
                *filled = None;
                shared.update(|_| ());
                true
            }
        };
        send.taken = is_sent.then_some(bytes.len());
        Ok(())
    }
}

/// A sole writer borrows no buffer, as a `SendHalf` cannot.
fn pick_send(handle: &mut Handle<'_>, is_sole_writer: bool) -> Send {
    let description = handle.shared.description.clone();
    let (random, scenario, is_raw) = (&mut *handle.random, handle.scenario, handle.is_raw);
    let sizes = [
        random.below(9),
        random.below(100),
        random.below(3000),
        random.below(70_000),
        LARGE_MESSAGE + random.below(170_000),
    ];
    let mut len = random.pick(&sizes) % scenario.largest_message.min(description.max_message);
    if is_raw {
        len = len.min(scenario.profile.capabilities.max_message);
    }
    let overflow = random.pick(&[Overflow::StageUpToLimit, Overflow::StageAll, Overflow::StageWithoutBuffer]);
    let way = match random.below(8) {
        0..3 => Way::Pack,
        3..5 => Way::Copy { split: random.below(len + 1), overflow },
        5 if !is_sole_writer && len <= description.buffer_size => Way::Lent(None),
        _ => Way::ZeroCopy { header: random.below(len.min(40) + 1) },
    };
    let tag = if is_raw { 0 } else { random.pick(&[0, 0, 7, MAX_TAG]) };
    Send { message: Message { bytes: pick_bytes(random, len), tag }, way, taken: None }
}
