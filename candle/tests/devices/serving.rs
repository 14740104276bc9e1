//! Requests that join and leave one engine.

use std::collections::HashMap;

use candle_core::{DType, Device, Result};
use graphpool_candle::Sampling;
use graphpool_candle::llama::{Config, Engine, EngineOptions, Finish, Model, Request};

use crate::common::stock::{self, VOCABULARY, config};
use crate::common::weights::Weights;
use crate::common::{assert_refused, row, tokens};

crate::tests![
    each_request_gets_the_stock_tokens_whoever_else_is_there,
    a_request_ends_at_a_stop_token_or_the_last_position,
    a_seed_gives_the_same_tokens_in_any_batch,
    a_bad_request_is_refused_at_once,
];

pub fn model(dtype: DType, device: &Device) -> Result<Model> {
    let config = Config::from_json(&config("llama").to_string())?;
    Model::new(config, &Weights::default().builder(dtype, device))
}

pub fn engine(max_batch: usize, device: &Device) -> Result<Engine> {
    Engine::new(model(DType::F32, device)?, EngineOptions::default().max_batch(max_batch))
}

/// The tokens of each of `requests`, and why it has ended.
pub fn serve(engine: &mut Engine, requests: &[Request]) -> Result<Vec<(Vec<u32>, Finish)>> {
    let ids = requests
        .iter()
        .map(|request| engine.submit(request.clone()))
        .collect::<Result<Vec<_>>>()?;
    let mut events = Vec::new();
    while !engine.is_idle() {
        events.extend(engine.step()?);
    }
    let answer = |id| {
        let own: Vec<_> = events.iter().filter(|event| event.request == id).collect();
        (own.iter().map(|event| event.token).collect(), own.last().unwrap().finish.unwrap())
    };
    Ok(ids.into_iter().map(answer).collect())
}

fn each_request_gets_the_stock_tokens_whoever_else_is_there(device: &Device) -> Result<()> {
    let mut stock =
        stock::decoder(&config("llama"), Weights::default().builder(DType::F32, device))?;
    let (mut engine, mut random) = (engine(5, device)?, fastrand::Rng::with_seed(3));
    let (mut expected, mut left) =
        (HashMap::new(), vec![1, 300, 2, 17, 128, 129, 5, 64, 30, 9, 70, 3]);
    let mut most_at_once = 0;
    while !(left.is_empty() && engine.is_idle()) {
        if let Some(len) = left.pop_if(|_| random.u8(..3) == 0) {
            let (prompt, count) = (tokens(len as u64, len, VOCABULARY), random.usize(1..40));
            let mut answer = stock::generate(&mut stock, &row(&prompt, device)?, count)?;
            answer.reverse();
            expected.insert(engine.submit(Request::new(prompt, count))?, answer);
        }
        let events = engine.step()?;
        most_at_once = most_at_once.max(events.len());
        for event in events {
            let rest = expected.get_mut(&event.request).expect("the request is under way");
            assert_eq!(Some(event.token), rest.pop());
            assert_eq!(event.finish, rest.is_empty().then_some(Finish::Length));
            if rest.is_empty() || random.u8(..100) == 0 {
                engine.cancel(event.request)?;
                expected.remove(&event.request);
            }
        }
    }
    assert!(expected.is_empty() && most_at_once == 5, "{most_at_once}");
    assert!(!device.is_cuda() || engine.stats().replays > 30, "{:?}", engine.stats());
    Ok(())
}

fn a_request_ends_at_a_stop_token_or_the_last_position(device: &Device) -> Result<()> {
    let (mut engine, request) = (engine(2, device)?, Request::new([1, 2, 3], 6));
    let (whole, _) = serve(&mut engine, std::slice::from_ref(&request))?.remove(0);
    let long = Request::new(tokens(0, 510, VOCABULARY), usize::MAX);
    let answers = serve(&mut engine, &[request.stop_tokens([whole[2]]), long])?;
    assert_eq!(answers[0], (whole[..3].to_vec(), Finish::Stop));
    assert_eq!((answers[1].0.len(), answers[1].1), (3, Finish::Length));
    Ok(())
}

fn a_seed_gives_the_same_tokens_in_any_batch(device: &Device) -> Result<()> {
    let request =
        |seed| Request::new([7, 8], 12).sampling(Sampling::temperature(1.0).top_k(50).seed(seed));
    let requests = [request(1), request(2), Request::new([9], 20), request(1)];
    let together = serve(&mut engine(4, device)?, &requests)?;
    assert_eq!(together, serve(&mut engine(1, device)?, &requests)?);
    assert!(together[0] == together[3] && together[0] != together[1]);
    Ok(())
}

fn a_bad_request_is_refused_at_once(device: &Device) -> Result<()> {
    assert_refused(engine(0, device), "max_batch");
    assert_refused(engine(usize::MAX, device), "max_batch");
    let mut engine = engine(2, device)?;
    for (request, words) in [
        (Request::new([], 1), "0 tokens"),
        (Request::new(vec![0; 513], 1), "513 tokens"),
        (Request::new([VOCABULARY as u32], 1), "vocabulary"),
        (Request::new([0], 0), "at least one"),
        (Request::new([0], 1).sampling(Sampling::temperature(-1.0)), "temperature"),
    ] {
        assert_refused(engine.submit(request), words);
    }
    assert!(engine.is_idle() && engine.step()?.is_empty());
    Ok(())
}
