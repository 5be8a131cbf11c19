use bytes::Bytes;

use crate::protocol::record::Record;

/// A message that has arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its bytes. Small messages share memory with their neighbours, and keep it alive.
    pub data: Bytes,
    /// The sender's tag.
    pub tag: u64,
}

/// Messages that arrived together. Reading them from here costs no lock and no reference count.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(super) records: Bytes,
    pub(super) whole: Option<Message>,
}

impl Batch {
    /// Each message's bytes and tag, in order. There is at least one.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], u64)> {
        let mut rest = &self.records[..];
        let records = std::iter::from_fn(move || {
            let record = Record::at(rest, 0)?;
            let data = rest.get(record.header_size()..)?.get(..record.len)?;
            rest = rest.get(record.size()..)?;
            Some((data, record.tag))
        });
        records.chain(self.whole.iter().map(|message| (&message.data[..], message.tag)))
    }

    /// One of the messages that [`Self::iter`] gives, uncopied. It keeps the others' memory alive, unless it is not a record.
    #[inline]
    pub(crate) fn share(&self, data: &[u8]) -> Bytes {
        match &self.whole {
            Some(message) if std::ptr::eq(data, &message.data[..]) => message.data.clone(),
            _ => self.records.slice_ref(data),
        }
    }
}
