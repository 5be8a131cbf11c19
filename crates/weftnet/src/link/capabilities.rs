use crate::Result;
use crate::error::incapable;
use crate::fabric::environment_hint;

/// What a link can do. The layers above ask this, and never a provider's name.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The most bytes in one message.
    pub max_message: usize,
    /// The most bytes in one read or write.
    pub max_transfer: usize,
    /// The most spans in one message.
    pub max_gather: usize,
    /// The most bytes that can be injected.
    pub max_inject: usize,
    /// The most unfinished sends, reads and writes.
    pub send_depth: usize,
    /// The most posted receives.
    pub receive_depth: usize,
    /// How many bytes of a send's remote data reach the peer.
    pub remote_data_bytes: usize,
    /// An inject takes a place in the send queue, and has a completion. Otherwise injects queue without limit.
    pub completes_injects: bool,
    /// A message that finds no receive posted waits at no cost, as in a socket, so a few receives are enough.
    pub buffers_messages: bool,
    /// It takes no receives. Its messages are read where they lie.
    pub receives_in_place: bool,
    /// Registering pins pages: it is slow, and counts against `ulimit -l`.
    pub pins_memory: bool,
    /// A device makes each of the peer's writes, and so none goes on once its key has been closed. Software that copies would go on.
    pub has_device_writes: bool,
    /// It can read and write the peer's memory.
    pub has_remote_memory: bool,
    /// Keys that were made for one link hold for a later one between the same addresses.
    pub keeps_keys: bool,
    /// The provider may have the peer read a large message from where it lies, with a key for the whole buffer.
    pub exposes_sends: bool,
    /// A message arrives only after the writes that were posted before it. With remote memory, this or
    /// `confirms_writes` must hold.
    pub orders_sends_after_writes: bool,
    /// A write that asks for it completes only when its bytes are in the peer's memory.
    pub confirms_writes: bool,
}

impl Capabilities {
    /// Fails unless one send can gather `gather` buffers, and `depth` sends and receives can be queued.
    pub fn require(&self, gather: usize, depth: usize) -> Result<()> {
        let Self { max_gather, send_depth, receive_depth, .. } = *self;
        if max_gather >= gather && send_depth.min(receive_depth) >= depth {
            return Ok(());
        }
        Err(incapable(&format!(
            "the device gathers {max_gather} buffers and queues {send_depth} sends and {receive_depth} receives, where \
             weftnet needs {gather}, {depth} and {depth}{}",
            environment_hint()
        )))
    }
}
