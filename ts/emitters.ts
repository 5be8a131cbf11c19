import { EventEmitter } from 'node:events'
import { throwLater } from './errors'

/** Emits an event. What a listener throws becomes an uncaught exception, and disturbs nothing else. */
export function emitSafely(emitter: object, event: string, ...values: unknown[]): void {
  try {
    ;(emitter as EventEmitter).emit(event, ...values)
  } catch (error) {
    throwLater(error)
  }
}

/** Calls `added` whenever a listener for `event` is. A 'newListener' listener would not survive `removeAllListeners`. */
export function afterAdding<T extends object>(prototype: T, event: string, added: (emitter: T) => void): void {
  // `once` goes through these too.
  for (const name of ['on', 'addListener', 'prependListener'] as const) {
    function value(this: T, addedTo: string, listener: () => void): T {
      EventEmitter.prototype[name].call(this, addedTo, listener)
      if (addedTo === event) added(this)
      return this
    }
    Object.defineProperty(prototype, name, { configurable: true, writable: true, value })
  }
}
