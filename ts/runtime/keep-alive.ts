import type { Driver } from './driver'

/** One reason to keep the process alive, which can be given and taken back any number of times. */
export class KeepAlive {
  readonly #driver: Driver
  #isOn = false

  constructor(driver: Driver) {
    this.#driver = driver
  }

  set(isOn: boolean): void {
    if (isOn === this.#isOn) return
    this.#isOn = isOn
    if (isOn) this.#driver.ref()
    else this.#driver.unref()
  }
}
