use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Extension, TIMESTAMP};

const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// A time that is a `Date` in JavaScript.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub SystemTime);

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let since_epoch = match self.0.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        let (seconds, nanos) = (since_epoch.div_euclid(NANOS_PER_SECOND), since_epoch.rem_euclid(NANOS_PER_SECOND));
        let bytes = if seconds >> 34 == 0 {
            ((nanos << 34 | seconds) as u64).to_be_bytes().to_vec()
        } else {
            [&(nanos as u32).to_be_bytes()[..], &(seconds as i64).to_be_bytes()].concat()
        };
        Extension((TIMESTAMP, bytes.into())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Extension((extension, bytes)) = Extension::deserialize(deserializer)?;
        let time = time_of(&bytes).filter(|_| extension == TIMESTAMP);
        time.map(Self).ok_or_else(|| de::Error::custom("expected a Date"))
    }
}

fn time_of(bytes: &[u8]) -> Option<SystemTime> {
    let all = bytes.iter().fold(0, |all: u128, byte| all << 8 | u128::from(*byte));
    let (seconds, nanos) = match bytes.len() {
        4 | 8 => (all as i64 & ((1 << 34) - 1), (all >> 34) as u64),
        12 => (all as i64, (all >> 64) as u64),
        _ => return None,
    };
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time?.checked_add(Duration::from_nanos(nanos))
}
