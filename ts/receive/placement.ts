// Tells the engine where coming messages may land, for the `receiveInto` calls at the head of the queue.

import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import type { Waiter, Waiters } from './waiters'

/** `LARGE_MESSAGE` in `outbound.rs`. Smaller messages are copied, and others may be offered a place. */
export const LARGE_MESSAGE = 128 << 10
const MOST_NAMED = 16

export class Landings {
  /** By the number of messages that come before each. */
  readonly named = new Map<number, Waiter>()
  /** The queue has changed under places that could not be taken back. Their messages must be copied out again. */
  isStale = false
  /** The engine has forgotten the connection, and with it which messages have landed. */
  isClosed = false
  readonly #driver: Driver
  readonly #id: number

  constructor(driver: Driver, id: number) {
    this.#driver = driver
    this.#id = id
  }

  /** `next` counts the messages before the one that the oldest waiter will get. */
  plan(waiters: Waiters, next: number): void {
    if (waiters.hasTagged) return
    let index = next
    for (
      let place = waiters.untagged.first;
      place && !place.value.wantsAll && index < next + MOST_NAMED;
      place = place.next, index++
    ) {
      const { target } = place.value
      const region = target && target.length >= LARGE_MESSAGE && !this.named.has(index) && regionOf(target)
      if (region && this.#driver.core.nameTarget(this.#id, index, region.memory, target)) {
        this.named.set(index, place.value)
        this.#driver.poke()
      }
    }
  }

  /** The waiter whose place was named for this message, if any. */
  arrived(index: number): Waiter | undefined {
    const waiter = this.named.get(index)
    this.named.delete(index)
    this.isStale &&= this.named.size > 0
    return waiter
  }

  /** Takes back every place whose message has not begun to land. */
  withdraw(): void {
    for (const index of this.named.keys())
      if (!this.isClosed && this.#driver.core.withdrawTarget(this.#id, index)) this.named.delete(index)
    this.isStale = this.named.size > 0
    this.#driver.poke()
  }

  isLanding(waiter: Waiter): boolean {
    return [...this.named.values()].includes(waiter)
  }
}
