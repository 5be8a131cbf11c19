import type { AsyncResource } from 'node:async_hooks'
import type { EventEmitter } from 'node:events'
import { throwLater } from './errors'

/** Emits an event. What a listener throws becomes an uncaught exception, and disturbs nothing else. */
export function emitSafely(emitter: object, event: string, ...values: unknown[]): void {
  try {
    ;(emitter as EventEmitter).emit(event, ...values)
  } catch (error) {
    throwLater(error)
  }
}

/** As `emitSafely`. Returns whether anything listens for the event. */
export function emitIfHeard(emitter: object, event: string, ...values: unknown[]): boolean {
  const isHeard = (emitter as EventEmitter).listenerCount(event) > 0
  emitSafely(emitter, event, ...values)
  return isHeard
}

/**
 * As `emitSafely`, in the async context of what the event belongs to. One poll serves every connection, so its own context is
 * that of whichever call came first.
 */
export function emitIn(context: AsyncResource, emitter: object, event: string, ...values: unknown[]): void {
  context.runInAsyncScope(emitSafely, undefined, emitter, event, ...values)
}

function after<T extends object>(
  prototype: T,
  methods: readonly (keyof EventEmitter & string)[],
  event: string,
  changed: (emitter: T) => void,
): void {
  for (const name of methods) {
    const inner = prototype[name as keyof T] as (...given: unknown[]) => unknown
    function value(this: T, ...given: unknown[]): T {
      inner.apply(this, given)
      if (given.length === 0 || given[0] === event) changed(this)
      return this
    }
    Object.defineProperty(prototype, name, { configurable: true, writable: true, value })
  }
}

/**
 * Calls `added` whenever a listener for `event` is; `once` goes through these methods too. A 'newListener' listener
 * would not survive `removeAllListeners`.
 */
export function afterAdding<T extends object>(prototype: T, event: string, added: (emitter: T) => void): void {
  after(prototype, ['on', 'addListener', 'prependListener'], event, added)
}

export function afterRemoving<T extends object>(prototype: T, event: string, removed: (emitter: T) => void): void {
  after(prototype, ['off', 'removeListener', 'removeAllListeners'], event, removed)
}
