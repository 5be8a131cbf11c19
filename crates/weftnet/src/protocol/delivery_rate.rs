//! Estimates how fast a rail delivers, from how long what was in flight took to get through.

use std::time::{Duration, Instant};

/// With less in flight, the time says more about the round trip than about the rate.
const LEAST_SAMPLE: usize = 16 << 10;
/// How much of the estimate each sample replaces.
const GAIN: f64 = 0.25;

/// When something was sent, and how much was in flight with it then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InFlight {
    pub since: Instant,
    pub bytes_in_flight: usize,
}

/// It averages times and not rates, so that a link that slows down shows at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeliveryRate {
    seconds_per_byte: Option<f64>,
}

impl DeliveryRate {
    pub fn handle_arrival(&mut self, InFlight { since, bytes_in_flight }: InFlight, now: Instant) {
        if bytes_in_flight >= LEAST_SAMPLE {
            let sample = (now - since).max(Duration::from_micros(1)).as_secs_f64() / bytes_in_flight as f64;
            let before = self.seconds_per_byte.unwrap_or(sample);
            self.seconds_per_byte = Some(before + GAIN * (sample - before));
        }
    }

    /// 0 until it is known.
    pub fn bytes_per_second(self) -> f64 {
        self.seconds_per_byte.map_or(0.0, f64::recip)
    }

    /// Its share of some bytes, if they are divided among all the rails so that each needs the same time.
    pub fn share_of(self, bytes: u64, all: impl Iterator<Item = Self>) -> usize {
        let total: f64 = all.map(Self::bytes_per_second).sum();
        if total > 0.0 { (bytes as f64 * self.bytes_per_second() / total) as usize } else { 0 }
    }
}
