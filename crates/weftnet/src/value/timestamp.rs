use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Buf;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_bytes::ByteBuf;

use super::format::{DATE, newtype};

const NANOS_PER_MILLI: i128 = 1_000_000;
/// A `Date` is at most so many milliseconds from 1970.
const LATEST: f64 = 8.64e15;

/// A time that is a `Date` in JavaScript, which keeps only its whole milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub SystemTime);

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let since_epoch = match self.0.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        let (millis, nanos) = (since_epoch.div_euclid(NANOS_PER_MILLI) as f64, since_epoch.rem_euclid(NANOS_PER_MILLI));
        if millis.abs() > LATEST {
            return Err(ser::Error::custom("it is a time beyond the range of a Date"));
        }
        let item = [&[DATE][..], &millis.to_le_bytes(), &(nanos as u32).to_le_bytes()].concat();
        serializer.serialize_newtype_struct(newtype::DATE, &ByteBuf::from(item))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(newtype::DATE, DateVisitor)
    }
}

struct DateVisitor;

impl<'de> Visitor<'de> for DateVisitor {
    type Value = Timestamp;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a Date")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, item: D) -> Result<Timestamp, D::Error> {
        time_of(&ByteBuf::deserialize(item)?).map(Timestamp).ok_or_else(|| de::Error::custom("expected a Date"))
    }
}

fn time_of(item: &[u8]) -> Option<SystemTime> {
    let mut rest = item.strip_prefix(&[DATE])?;
    let millis = rest.try_get_f64_le().ok().filter(|millis| millis.fract() == 0.0 && millis.abs() <= LATEST)?;
    let nanos = rest.try_get_u32_le().ok().filter(|nanos| i128::from(*nanos) < NANOS_PER_MILLI)?;
    let whole = Duration::from_millis(millis.abs() as u64);
    let time = if millis < 0.0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time?.checked_add(Duration::from_nanos(nanos.into()))
}
