// Names the memory of the `receiveInto` calls at the head of the queue as targets, so that the peer can write their
// messages straight into it.
import { Size } from '../binding'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import type { Waiter, Waiters } from './waiters'

const MOST_TARGETS = 16

export class Placement {
  /** The calls whose targets have been named, by the number of messages that come before each. */
  readonly named = new Map<number, Waiter>()
  /** The queue has changed under targets that could not be taken back. Their messages must be copied out again. */
  isStale = false
  /** The engine has forgotten the connection, and with it which messages have been placed. */
  isClosed = false
  readonly #driver: Driver
  readonly #id: number

  constructor(driver: Driver, id: number) {
    this.#driver = driver
    this.#id = id
  }

  /** `next` counts the messages before the one that the oldest waiter will get. */
  nameTargets(waiters: Waiters, next: number): void {
    if (waiters.hasTagged) return
    let entry = waiters.untagged.first
    for (let index = next; index < next + MOST_TARGETS && entry && !entry.value.wantsAll; index++) {
      if (!this.named.has(index)) this.#nameTarget(index, entry.value)
      entry = entry.next
    }
  }

  #nameTarget(index: number, waiter: Waiter): void {
    const { target } = waiter
    const region = target && target.length >= Size.LargeMessage && regionOf(target)
    if (!region) return
    const isNamed = this.#driver.update((core) => core.buffers.nameTarget(this.#id, index, region.memory, target))
    if (isNamed) this.named.set(index, waiter)
  }

  /** Returns the waiter whose target was named for this message, if any. */
  handleArrival(index: number): Waiter | undefined {
    const waiter = this.named.get(index)
    this.named.delete(index)
    this.isStale &&= this.named.size > 0
    return waiter
  }

  /** Takes back every target that the peer has not been told of. */
  withdraw(): void {
    for (const index of this.isClosed ? [] : this.named.keys()) {
      const isFree = this.#driver.update((core) => core.buffers.withdrawTarget(this.#id, index))
      if (isFree) this.named.delete(index)
    }
    this.isStale = this.named.size > 0
  }

  isNamed(waiter: Waiter): boolean {
    return [...this.named.values()].includes(waiter)
  }
}
