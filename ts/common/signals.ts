import { addAbortListener } from 'node:events'
import type { Cancel } from './timers'

interface Watchers {
  readonly actions: Set<() => void>
  readonly listening: Disposable
}

/** Adding a listener to a signal takes time in proportion to those that it has, so each signal gets only one. */
const watchersBySignal = new WeakMap<AbortSignal, Watchers>()

function listenTo(signal: AbortSignal): Watchers {
  const actions = new Set<() => void>()
  const listening = addAbortListener(signal, () => {
    watchersBySignal.delete(signal)
    for (const action of actions) action()
  })
  const watchers = { actions, listening }
  watchersBySignal.set(signal, watchers)
  return watchers
}

/** Calls `action` when the signal aborts. If the signal has aborted already, the call comes in a microtask. */
export function watchSignal(signal: AbortSignal, action: () => void): Cancel {
  const { actions, listening } = watchersBySignal.get(signal) ?? listenTo(signal)
  actions.add(action)
  return () => {
    const wasLast = actions.delete(action) && actions.size === 0
    if (!wasLast) return
    watchersBySignal.delete(signal)
    listening[Symbol.dispose]()
  }
}
