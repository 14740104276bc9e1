//! An observer of mappings that checks what it is told.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use graphpool::{Allocator, MapEvent, Observer};

/// The mappings that an observer knows of, as a library that registers memory would keep them.
pub struct Registry {
    ends: Arc<Mutex<BTreeMap<u64, u64>>>,
    mistakes: Arc<Mutex<Vec<MapEvent>>>,
    _observer: Observer,
}

impl Registry {
    pub fn of(alloc: &Allocator) -> Self {
        let (ends, mistakes): (Arc<Mutex<BTreeMap<_, _>>>, Arc<Mutex<Vec<_>>>) = Default::default();
        let (device, known, wrong) = (alloc.device().clone(), ends.clone(), mistakes.clone());
        let observer = alloc.on_map_event(move |event| {
            let mut known = known.lock().unwrap();
            let (span, fits) = match event {
                MapEvent::Mapped(span) => (span, known.insert(span.start, span.end).is_none()),
                MapEvent::Unmapping(span) => (span, known.remove(&span.start) == Some(span.end)),
                _ => unreachable!(),
            };
            if !fits || device.host_control().is_some_and(|host| !host.is_mapped(span.clone())) {
                wrong.lock().unwrap().push(event.clone());
            }
        });
        Self { ends, mistakes, _observer: observer }
    }

    #[track_caller]
    pub fn assert_agrees_with(&self, alloc: &Allocator) {
        assert_eq!(*self.mistakes.lock().unwrap(), []);
        let known: u64 = self.ends.lock().unwrap().iter().map(|(start, end)| end - start).sum();
        assert_eq!(known, alloc.stats().reserved_bytes);
    }
}
