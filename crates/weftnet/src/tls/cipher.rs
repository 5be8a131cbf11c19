//! Seals the pages of one link, and opens the peer's.
//!
//! A page's nonce is its place in its direction, which is never sent. So one that is dropped, repeated or out of order
//! fails to open, as an altered one does.

use std::fmt;

use rustls::quic::{Keys, PacketKey, PacketKeySet, Secrets};

use crate::{Error, ErrorKind, Result};

/// What sealing adds to a page.
pub const TAG: usize = 16;
/// The cookie stays readable, as on shared receives nothing else says whose page it is. The tag covers it.
const CLEAR: usize = 8;
/// A page uses one unit of its key's life for each of these that it has begun.
const UNIT_BYTES: usize = 16 << 10;
/// RFC 9001 allows AES-GCM twice as many packets, of four times the size.
const KEY_LIFE: u64 = 1 << 22;

struct Direction {
    key: Box<dyn PacketKey>,
    next_keys: Secrets,
    pick_key: fn(PacketKeySet) -> Box<dyn PacketKey>,
    pages: u64,
    units_used: u64,
}

impl Direction {
    /// Both ends count the same pages, so they change keys at the same one without a word.
    fn count_page(&mut self, len: usize) {
        self.pages += 1;
        self.units_used += len.div_ceil(UNIT_BYTES) as u64;
        if self.units_used >= KEY_LIFE {
            self.key = (self.pick_key)(self.next_keys.next_packet_keys());
            self.units_used = 0;
        }
    }
}

pub struct Cipher {
    sending: Direction,
    receiving: Direction,
}

impl Cipher {
    pub(super) fn new(keys: Keys, next_keys: Secrets) -> Self {
        let direction =
            |key, pick_key| Direction { key, next_keys: next_keys.clone(), pick_key, pages: 0, units_used: 0 };
        Self {
            sending: direction(keys.local.packet, |keys: PacketKeySet| keys.local),
            receiving: direction(keys.remote.packet, |keys: PacketKeySet| keys.remote),
        }
    }

    /// The page's last [`TAG`] bytes are room for its tag. If this fails, the page must not be sent.
    pub fn seal(&mut self, page: &mut [u8]) -> Result<()> {
        let failed = || Error::new(ErrorKind::Reset, "the connection broke: a page could not be sealed");
        let len = page.len();
        let (cookie, rest) = page.split_at_mut_checked(CLEAR).ok_or_else(failed)?;
        let (content, room) = rest.split_last_chunk_mut::<TAG>().ok_or_else(failed)?;
        let tag = self.sending.key.encrypt_in_place(self.sending.pages, cookie, content).map_err(|_| failed())?;
        room.copy_from_slice(tag.as_ref());
        self.sending.count_page(len);
        Ok(())
    }

    /// Returns the page's length without its tag. After `None`, its link must be given up.
    pub fn open(&mut self, page: &mut [u8]) -> Option<usize> {
        let len = page.len();
        let (cookie, rest) = page.split_at_mut_checked(CLEAR)?;
        let content = self.receiving.key.decrypt_in_place(self.receiving.pages, cookie, rest).ok()?;
        self.receiving.count_page(len);
        Some(CLEAR + content.len())
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Cipher(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::Tls;

    const PAGE: &[u8] = b"a cookieand the rest";

    fn pair() -> [Cipher; 2] {
        let mut ends = [Tls::anonymous().dial("").unwrap(), Tls::anonymous().accept().unwrap()];
        for from in [0, 1, 0] {
            let body = ends[from].next_body().unwrap();
            ends[1 - from].handle_body(&body).unwrap();
        }
        ends.map(|end| end.finish().unwrap().cipher)
    }

    fn sealed(cipher: &mut Cipher) -> Vec<u8> {
        let mut page = [PAGE, &[0; TAG]].concat();
        cipher.seal(&mut page).unwrap();
        page
    }

    fn opens(cipher: &mut Cipher, page: &[u8]) -> bool {
        let mut page = page.to_vec();
        cipher.open(&mut page).is_some_and(|len| &page[..len] == PAGE)
    }

    #[test]
    fn a_page_opens_only_whole_once_in_its_place_and_at_the_other_end() {
        let [mut sender, mut receiver] = pair();
        let (first, second) = (sealed(&mut sender), sealed(&mut sender));
        assert!(first[..CLEAR] == PAGE[..CLEAR] && first[CLEAR..PAGE.len()] != second[CLEAR..PAGE.len()]);
        for bit in 0..8 * first.len() {
            let mut flipped = first.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!opens(&mut receiver, &flipped) && !opens(&mut receiver, &first[..bit / 8]));
        }
        assert!(!opens(&mut sender, &first) && !opens(&mut pair()[1], &first) && !opens(&mut receiver, &second));
        assert_eq!([&first, &first, &second].map(|page| opens(&mut receiver, page)), [true, false, true]);
    }

    #[test]
    fn each_direction_changes_its_key_before_its_limit() {
        let [mut near, mut far] = pair();
        assert!(KEY_LIFE < near.sending.key.confidentiality_limit());
        for _ in 0..3 {
            (near.sending.units_used, far.receiving.units_used) = (KEY_LIFE - 1, KEY_LIFE - 1);
            assert!(opens(&mut far, &sealed(&mut near)) && opens(&mut far, &sealed(&mut near)));
            assert!(opens(&mut near, &sealed(&mut far)));
        }
        near.sending.units_used = KEY_LIFE - 1;
        assert!(opens(&mut far, &sealed(&mut near)) && !opens(&mut far, &sealed(&mut near)));
    }
}
