//! The memory that hosts have opened to their peers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::Result;
use crate::memory::{Exposable, PendingKeys, RegistrationCache, RemoteKeys};
use crate::platform::simulated::Clock;
use crate::rma::{Access, DeviceId, RemoteAddress};

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, Exposable>,
    last_number: u64,
}

/// A key is the memory's number and the device that it holds on. Its addresses count from the memory's start.
#[derive(Clone, Default)]
pub struct KeyTable(Arc<Mutex<Table>>);

const DEVICE_BITS: u32 = 8;

impl KeyTable {
    pub fn open(&self, devices: &[DeviceId], memory: Exposable) -> RemoteKeys {
        let mut table = self.0.lock();
        table.last_number += 1;
        let number = table.last_number;
        table.open.insert(number, memory);
        let key_on = |&device: &DeviceId| (device, RemoteAddress { address: 0, key: number << DEVICE_BITS | device.0 });
        let close = scopeguard::guard(self.clone(), move |keys| drop(keys.0.lock().open.remove(&number)));
        RemoteKeys::new(devices.iter().map(key_on).collect(), close)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().open.is_empty()
    }

    /// A real device would drop the link over a bad key, so the engine must never use one.
    fn with_memory<T>(&self, device: DeviceId, key: u64, wanted: Access, call: impl FnOnce(&Exposable) -> T) -> T {
        assert_eq!(key % (1 << DEVICE_BITS), device.0, "a key was used on another device");
        let table = self.0.lock();
        let memory = table.open.get(&(key >> DEVICE_BITS)).expect("a key was used after its memory was closed");
        assert!([wanted, Access::ReadWrite].contains(&memory.access()), "a key was used beyond its access");
        call(memory)
    }

    pub fn read(&self, device: DeviceId, from: RemoteAddress, len: usize) -> Vec<u8> {
        self.with_memory(device, from.key, Access::Read, |memory| {
            let mut rest = memory.span().clone();
            rest.split_to(from.address as usize);
            assert!(len <= rest.len(), "a read ran past the exposed memory");
            rest.split_to(len).as_volatile().to_vec()
        })
    }

    pub fn write(&self, device: DeviceId, to: RemoteAddress, bytes: &[u8]) {
        self.with_memory(device, to.key, Access::Write, |memory| {
            let Exposable::Writable(target, _) = memory else { unreachable!() };
            let has_fitted = target.write_at(to.address as usize, bytes.into());
            assert!(has_fitted, "a write ran past the exposed memory");
        });
    }
}

/// A registration whose result is held back until its time.
pub struct Registration {
    pub clock: Clock,
    pub ready_at: Instant,
    pub result: Option<Result<RemoteKeys>>,
}

impl PendingKeys for Registration {
    fn poll(&mut self, _: &mut RegistrationCache) -> Option<Result<RemoteKeys>> {
        self.result.take_if(|_| self.ready_at <= self.clock.now())
    }
}
